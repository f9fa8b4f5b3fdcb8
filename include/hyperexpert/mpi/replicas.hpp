#pragma once

// Keeping the ranks' copies of a module equal.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "hyperexpert/core/random.hpp"
#include "hyperexpert/io/state_dict.hpp"
#include "hyperexpert/mpi/communicator.hpp"

namespace hyperexpert {
namespace detail {

/// Throws on all ranks, where the messages that follow would not match.
inline void require_same_layout(const Communicator& ranks, const StateDict& state) {
  std::uint64_t own = state.streams.size();
  for (const Slot& slot : state.slots) {
    own = random_bits(own, static_cast<std::uint64_t>(slot.tensor.dtype));
    for (const Index size : slot.tensor.shape)
      own = random_bits(own, static_cast<std::uint64_t>(size));
  }
  std::uint64_t first = own;
  ranks.broadcast(std::span(&first, 1));
  const double others = ranks.sum(first != own ? 1 : 0);
  require(others == 0, "broadcast_parameters: on ", others, " of ", ranks.size(),
          " ranks the model has other sizes or scalar types than on rank 0");
}

/// Writes only what differs: any write makes an optimizer drop its master copy.
inline void broadcast_tensor(const Communicator& ranks, const AnyTensor& tensor) {
  constexpr Index piece = Index{1} << 20;
  for (Index first = 0; first < tensor.shape.size(); first += piece) {
    const Index count = std::min(piece, tensor.shape.size() - first);
    std::vector<char> own(static_cast<std::size_t>(count * stored_type(tensor.dtype).bytes));
    tensor.read(own.data(), first, count);
    std::vector<char> received = own;
    ranks.broadcast(std::span(received));
    if (received != own) tensor.write(received.data(), first, count);
  }
}

inline void broadcast_state(const Communicator& ranks, const StateDict& state) {
  for (const auto& [name, stream] : state.streams)
    stream->rank = static_cast<std::uint64_t>(ranks.rank());
  if (ranks.size() == 1) return;
  require_same_layout(ranks, state);
  for (const Slot& slot : state.slots) {
    if (slot.tensor.write) broadcast_tensor(ranks, slot.tensor);
  }
  for (const auto& [name, stream] : state.streams) {
    ranks.broadcast(std::span(&stream->key, 1));
    ranks.broadcast(std::span(&stream->calls, 1));
  }
}

}  // namespace detail

/// Gives every rank the parameters and buffers of rank 0, and dropout masks of its own. Call it
/// once, before or after all ranks load a checkpoint.
template <class M>
void broadcast_parameters(const Communicator& ranks, const M& module) {
  detail::broadcast_state(ranks, detail::StateDict(module));
}

/// Replaces each buffer of floats, such as a router's balancing bias, by its mean over the ranks.
/// Call it after `backward`, in every step that changes one.
template <class M>
void average_buffers(const Communicator& ranks, const M& module) {
  if (ranks.size() == 1) return;
  detail::for_each_leaf(module, [&]<class Leaf>(const detail::Path& /*path*/, const Leaf& leaf) {
    if constexpr (detail::is_instance<Leaf, Tensor>) {
      using T = typename Leaf::Scalar;
      if constexpr (Real<T>) {
        std::vector<T> values = leaf.to_vector();
        std::vector<double> sums(values.begin(), values.end());
        ranks.sum(std::span(sums));
        for (std::size_t i = 0; i < values.size(); ++i)
          values[i] = static_cast<T>(sums[i] / ranks.size());
        Leaf handle = leaf;
        handle.assign(values);
      }
    }
  });
}

}  // namespace hyperexpert
