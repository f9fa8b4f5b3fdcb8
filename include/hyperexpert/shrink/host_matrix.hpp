#pragma once

// The little linear algebra that choosing neurons needs. It is plain loops and the library's own
// product, because Eigen's expressions made up a quarter of a shrinking program's compile time.

#include <algorithm>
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
  const cpu::LargeFloatProducts exact(nullptr);  // an inverse does not survive rounding
  multiply_matrices<EigenCpu>(
      Product<float>{c.rows(), c.columns(), a.columns(), matrix<float>(a.row(0), a.stride()),
                     matrix<float>(b.row(0), b.stride()), c.row(0), c.stride(), c.row(0)});
}

HX_OUTLINE FloatMatrix product(const FloatMatrix& a, const FloatMatrix& b) {
  FloatMatrix c(a.rows(), b.columns());
  add_product(c, a, b);
  return c;
}

HX_OUTLINE FloatMatrix negated(const FloatMatrix& a) {
  return {a.rows(), a.columns(), [&](Index i, Index j) { return -a(i, j); }};
}

/// By Gauss-Jordan elimination in double, from the lower triangle. A positive definite matrix needs
/// no pivoting.
HX_OUTLINE FloatMatrix small_inverse(const FloatMatrix& block) {
  const Index n = block.rows();
  const HostMatrix<double> a(
      n, n, [&](Index i, Index j) { return block(std::max(i, j), std::min(i, j)); });
  for (Index k = 0; k < n; ++k) {
    const double pivot = std::exchange(a(k, k), 1);
    require(pivot > 0, "the neurons' Gram matrix is not positive definite in float; raise `ridge`");
    for (Index j = 0; j < n; ++j) a(k, j) /= pivot;
    for (Index i = 0; i < n; ++i) {
      if (i == k) continue;
      const double share = std::exchange(a(i, k), 0);
      cpu::Team::for_each(n, [&](Index j) { a(i, j) -= share * a(k, j); });
    }
  }
  return {n, n, a};
}

/// Inverts a positive definite matrix in place, by sweeping blocks of it.
inline void invert(const FloatMatrix& a) {
  constexpr Index block = 128;
  const Index n = a.rows();
  for (Index top = 0; top < n; top += block) {
    const Index size = std::min(block, n - top);
    const FloatMatrix pivot = small_inverse(a.block(top, top, size, size));
    const FloatMatrix solved = product(pivot, a.block(top, 0, size, n));
    add_product(a, negated(a.block(0, top, n, size)), solved);
    a.block(top, 0, size, n).fill(solved);
    a.block(0, top, n, size).fill([&](Index i, Index j) { return solved(j, i); });
    a.block(top, top, size, size).fill(negated(pivot));
  }
  a.fill([&](Index i, Index j) { return -a(i, j); });
}

}  // namespace hyperexpert::detail
