#pragma once

#include <cstdint>

#include "hyperexpert/walk/walk.hpp"

namespace hyperexpert {

/// A Walk through a model in memory, whose blocks the caller replaces. It holds no text out. The
/// model must outlive it.
template <class B, class T>
class BlockWalk {
 public:
  BlockWalk(const Decoder<B, T>& model, const Tensor<B, std::int32_t>& ids)
      : walk_(LayerSource<B, T>(model), {copy_to<EigenCpu>(ids)}) {}

  /// Goes on to a later layer, and returns its X and Y. They hold until the next call.
  Cache advance_to(Index layer) { return walk_.advance_to(layer); }

  /// Says that the current layer's block was replaced.
  void note_replacement() { walk_.replace(walk_.teacher().layer(walk_.layer())); }

 private:
  Walk<B, T> walk_;
};

}  // namespace hyperexpert
