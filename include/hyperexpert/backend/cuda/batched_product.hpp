#pragma once

// Many products of one size, whose matrices lie at even steps along two axes.

#include <array>

#include "hyperexpert/backend/cuda/product.hpp"

namespace hyperexpert::detail::cuda {

using Axes = std::array<Index, 2>;

/// Row-major matrices, of which (i, j) starts at data + i · steps[0] + j · steps[1].
template <class T>
struct Matrices {
  T* data;
  Index stride;  // between the rows as they are stored
  Axes steps;
  cublasOperation_t op = CUBLAS_OP_N;

  Matrices transposed() const { return {data, stride, steps, CUBLAS_OP_T}; }
};

/// c[m, n] = a[m, k] · b[k, n] for each of counts[0] × counts[1] places, or c += that. cuBLAS takes
/// one axis in a call, so it gets the longer. Like `multiply`, it computes cᵀ = bᵀ aᵀ.
template <class T>
void multiply_each(const Axes& counts, Index m, Index n, Index k, const Matrices<const T>& a,
                   const Matrices<const T>& b, const Matrices<Wide<T>>& c,
                   bool accumulate = false) {
  const std::size_t inner = counts[0] > counts[1] ? 0 : 1;
  const std::size_t outer = 1 - inner;
  const Wide<T> alpha = 1;
  const Wide<T> beta = accumulate ? 1 : 0;
  for (Index i = 0; i < counts[outer]; ++i) {
    check(cublasGemmStridedBatchedEx_64(
              Context::get().blas(), b.op, a.op, n, m, k, &alpha,                          //
              b.data + i * b.steps[outer], data_type<T>, b.stride, b.steps[inner],         //
              a.data + i * a.steps[outer], data_type<T>, a.stride, a.steps[inner], &beta,  //
              c.data + i * c.steps[outer], data_type<Wide<T>>, c.stride, c.steps[inner],   //
              counts[inner], compute_type<T>(), CUBLAS_GEMM_DEFAULT),
          "cublasGemmStridedBatchedEx");
  }
}

}  // namespace hyperexpert::detail::cuda
