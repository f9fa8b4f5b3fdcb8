#pragma once

// The little linear algebra that choosing neurons needs. It is plain loops and the library's own
// product, because Eigen's expressions made up a quarter of a shrinking program's compile time.

#include <algorithm>
#include <cmath>
#include <utility>

#include "hyperexpert/backend/cpu.hpp"
#include "hyperexpert/core/factories.hpp"

namespace hyperexpert::detail {

/// A row-major matrix on the host, or a block of one. Copies share the cells.
template <class T>
class HostMatrix {
 public:
  /// Sees [..., width] as [rows, width].
  explicit HostMatrix(Tensor<EigenCpu, T> tensor)
      : owner_(std::move(tensor)),
        data_(owner_.mutable_data()),
        rows_(owner_.shape().rows()),
        columns_(owner_.shape().width()),
        stride_(columns_) {}

  /// Of zeros.
  HostMatrix(Index rows, Index columns) : HostMatrix(Tensor<EigenCpu, T>({rows, columns})) {}

  /// Of the values cell(row, column).
  template <class Cell>
  HostMatrix(Index rows, Index columns, const Cell& cell) : HostMatrix(rows, columns) {
    fill(cell);
  }

  Index rows() const { return rows_; }
  Index columns() const { return columns_; }
  Index stride() const { return stride_; }
  T* row(Index i) const { return data_ + i * stride_; }
  T& operator()(Index i, Index j) const { return row(i)[j]; }

  /// The whole that this is, or is a block of.
  const Tensor<EigenCpu, T>& tensor() const { return owner_; }

  HX_OUTLINE HostMatrix block(Index top, Index left, Index rows, Index columns) const {
    HostMatrix part = *this;
    part.data_ = row(top) + left;
    part.rows_ = rows;
    part.columns_ = columns;
    return part;
  }

  template <class Cell>
  void fill(const Cell& cell) const {
    for (Index i = 0; i < rows_; ++i) {
      for (Index j = 0; j < columns_; ++j) (*this)(i, j) = static_cast<T>(cell(i, j));
    }
  }

 private:
  Tensor<EigenCpu, T> owner_;
  T* data_;
  Index rows_;
  Index columns_;
  Index stride_;
};

using FloatMatrix = HostMatrix<float>;

/// c += a b
HX_OUTLINE void add_product(const FloatMatrix& c, const FloatMatrix& a, const FloatMatrix& b) {
  const Bf16Products exact(false);  // an inverse does not survive rounding
  multiply_matrices<EigenCpu>(
      Product<float>{c.rows(), c.columns(), a.columns(), matrix<float>(a.row(0), a.stride()),
                     matrix<float>(b.row(0), b.stride()), c.row(0), c.stride(), c.row(0)});
}

HX_OUTLINE FloatMatrix product(const FloatMatrix& a, const FloatMatrix& b) {
  FloatMatrix c(a.rows(), b.columns());
  add_product(c, a, b);
  return c;
}

/// factor · aᵀ
HX_OUTLINE FloatMatrix flipped(const FloatMatrix& a, float factor = 1) {
  return {a.columns(), a.rows(), [&](Index i, Index j) { return factor * a(j, i); }};
}

/// R with Rᵀ R = A⁻¹: the inverse of Cholesky's factor, found in double from A's lower triangle.
/// Eliminating with A⁻¹ itself would square the rounding's effect, which neurons that all fire
/// together do not survive.
HX_OUTLINE FloatMatrix inverse_root(const FloatMatrix& block) {
  const Index n = block.rows();
  // A row holds R up to the column that is being eliminated, and what is left of A after it.
  const HostMatrix<double> a(
      n, n, [&](Index i, Index j) { return block(std::max(i, j), std::min(i, j)); });
  for (Index k = 0; k < n; ++k) {
    const double pivot = std::exchange(a(k, k), 1);
    require(pivot > 0, "the neurons' Gram matrix is not positive definite in float; raise `ridge`");
    for (Index i = k + 1; i < n; ++i) {
      const double share = std::exchange(a(i, k), 0) / pivot;
      cpu::Team::for_each(n, [&](Index j) { a(i, j) -= share * a(k, j); });
    }
    const double scale = 1 / std::sqrt(pivot);
    for (Index j = 0; j < n; ++j) a(k, j) = j <= k ? scale * a(k, j) : 0;
  }
  return {n, n, a};
}

/// Inverts a positive definite matrix in place, by sweeping blocks of it.
inline void invert(const FloatMatrix& a) {
  constexpr Index block = 128;
  const Index n = a.rows();
  for (Index top = 0; top < n; top += block) {
    const Index size = std::min(block, n - top);
    const FloatMatrix root = inverse_root(a.block(top, top, size, size));
    const FloatMatrix half = product(root, a.block(top, 0, size, n));
    const FloatMatrix solved = product(flipped(root), half);
    add_product(a, flipped(half, -1), half);
    a.block(top, 0, size, n).fill(solved);
    a.block(0, top, n, size).fill([&](Index i, Index j) { return solved(j, i); });
    a.block(top, top, size, size).fill(product(flipped(root, -1), root));
  }
  a.fill([&](Index i, Index j) { return -a(i, j); });
}

}  // namespace hyperexpert::detail
