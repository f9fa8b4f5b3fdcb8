#pragma once

#include <span>

#include "hyperexpert/core/factories.hpp"

namespace hyperexpert::detail {

struct GatherRows {
  const float* from;
  const Index* rows;
  Index width;
  float* to;

  HX_KERNEL void operator()(Index row, Index i) const {
    to[row * width + i] = from[rows[row] * width + i];
  }
};

/// A block's inputs and outputs [..., d], on a back end.
template <class B>
struct Pairs {
  Tensor<B, float> x;
  Tensor<B, float> y;

  /// Copies of those rows, which must exist.
  Pairs at(std::span<const Index> rows) const {
    const Index count = std::ssize(rows);
    const Index width = x.shape().width();
    const Tensor<B, Index> which({count}, rows);
    const auto gather = [&](const Tensor<B, float>& all) {
      auto some = Tensor<B, float>::uninitialized({count, width});
      for_each_cell<B>(count, width,
                       GatherRows{all.data(), which.data(), width, some.mutable_data()});
      return some;
    };
    return {gather(x), gather(y)};
  }
};

}  // namespace hyperexpert::detail
