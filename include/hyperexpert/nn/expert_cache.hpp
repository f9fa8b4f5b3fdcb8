#pragma once

#include "hyperexpert/nn/layer.hpp"
#include "hyperexpert/ops/chunks.hpp"

namespace hyperexpert {

/// What a chunked expert keeps between the tokens of one sequence. It belongs to the caller.
template <class B, class T>
class ExpertCache : detail::MoveOnly {
 public:
  /// Starts another sequence, in the same memory.
  void clear() { place_ = {}; }

 private:
  template <class, class>
  friend class GemmaHyperExpert;

  void fit(Index d, Index r) {
    if (matrices_.shape() == Shape{2, r, d}) return;
    matrices_ = Tensor<B, T>({2, r, d});
    summary_ = Tensor<B, Wide<T>>({d});
    clear();
  }

  detail::ChunkPlace place_;
  Tensor<B, T> matrices_;       // the last chunk's U and V
  Tensor<B, Wide<T>> summary_;  // the sum of the tokens since that chunk's first
};

}  // namespace hyperexpert
