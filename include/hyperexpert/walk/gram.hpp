#pragma once

#include <algorithm>
#include <vector>

#include "hyperexpert/walk/host_matrix.hpp"

namespace hyperexpert {

/// Sums hᵀh over pieces h[rows, width]. It is symmetric, so only one triangle is multiplied.
template <class B, class T>
class Gram {
 public:
  explicit Gram(Index width) : sums_({width, width}) {}

  Index width() const { return sums_.shape()[0]; }
  Index rows() const { return rows_; }

  void add(const Tensor<B, T>& piece) {
    detail::require_width("Gram", piece.shape(), width());
    add(piece.data(), piece.shape().rows());
  }

  /// The same for a pointer on the back end.
  void add(const T* piece, Index rows) {
    const Index n = width();
    // cuBLAS takes no heed of a product's reach, so a GPU gets the triangle as a staircase.
    const Index band = B::is_host ? n : detail::round_up(detail::ceil_div(n, 8), 192);
    Wide<T>* sums = sums_.mutable_data();
    std::vector<Product<T, Wide<T>>> bands;
    for (Index top = 0; top < n && rows > 0; top += band) {
      const Index end = std::min(top + band, n);
      bands.push_back({end - top, end, rows, transposed(piece + top, n), matrix(piece, n),
                       sums + top * n, n, sums + top * n, nullptr, top});
    }
    run<B>(Products<T, Wide<T>>{bands});
    rows_ += rows;
  }

  /// The sum so far over `count`, whole and on the host.
  Tensor<EigenCpu, float> divided_by(Index count) const {
    Tensor<EigenCpu, float> result;
    if constexpr (B::is_host) {
      result = cast<float>(sums_);
    } else {
      result = copy_to<EigenCpu>(cast<float>(sums_));
    }
    const detail::FloatMatrix whole(result);
    for (Index i = 0; i < width(); ++i) {
      for (Index j = 0; j <= i; ++j) whole(j, i) = whole(i, j) /= static_cast<float>(count);
    }
    return result;
  }

 private:
  Tensor<B, Wide<T>> sums_;
  Index rows_ = 0;
};

}  // namespace hyperexpert
