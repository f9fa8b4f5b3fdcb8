#pragma once

#include <array>
#include <cstddef>

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert {
namespace detail {

/// A base class, so that the array exists before the Recorder that points to it.
template <std::size_t Capacity>
struct NodeArray {
  std::array<Node, Capacity> nodes{};
};

template <std::size_t Capacity, std::size_t Needed>
constexpr bool check_capacity() {
  static_assert(Capacity >= Needed,
                "the tape is too small for this layer: give it at least the layer's tape_nodes");
  return true;
}

}  // namespace detail

/// Records up to `Capacity` ops for reverse-mode differentiation. An op or a loss takes one node,
/// and a layer at most its `tape_nodes`.
template <class B, std::size_t Capacity>
class Tape : private detail::NodeArray<Capacity>, public Recorder<B> {
 public:
  static constexpr std::size_t capacity = Capacity;

  Tape() : Recorder<B>(this->nodes) {}
};

/// A tape for a depth that is known only at run time. It keeps the room that it has grown to, so a
/// step no deeper than an earlier one allocates nothing. Only memory stops a loop that never
/// clears.
template <class B>
class GrowingTape : public Recorder<B> {
 public:
  GrowingTape() : Recorder<B>({}, true) {}
};

}  // namespace hyperexpert
