#pragma once

#include <atomic>
#include <concepts>

#include "hyperexpert/backend/cuda/rows.hpp"
#include "hyperexpert/core/primitives.hpp"

namespace hyperexpert {
namespace detail::cuda {

inline std::atomic<bool> tf32_allowed{false};

template <class T>
inline constexpr cudaDataType data_type = std::same_as<T, double>  ? CUDA_R_64F
                                          : std::same_as<T, float> ? CUDA_R_32F
                                                                   : CUDA_R_16BF;

template <class T>
cublasComputeType_t compute_type() {
  if (std::same_as<T, double>) return CUBLAS_COMPUTE_64F;
  return std::same_as<T, float> && tf32_allowed ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

template <class T>
cublasOperation_t operation(const Factor<T>& factor) {
  return factor.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/// c = bias + addend, for the product to add to.
template <class T, class Out>
struct StartProduct {
  Out* c;
  Index stride;
  const Out* addend;
  const T* bias;

  HX_KERNEL void operator()(Index row, Index column) const {
    const Index at = row * stride + column;
    Wide<T> sum = addend != nullptr ? widen(addend[at]) : 0;
    if (bias != nullptr) sum += widen(bias[column]);
    c[at] = static_cast<Out>(sum);
  }
};

/// cuBLAS is column-major, so it sees each of our matrices transposed, and computes cᵀ = bᵀ aᵀ.
template <class T, class Out>
void multiply(const Product<T, Out>& p) {
  if (p.m <= 0 || p.n <= 0) return;
  const bool adds = p.addend != nullptr || p.bias != nullptr;
  const bool started = p.addend == p.c && p.bias == nullptr;
  if (!started && (adds || p.k == 0)) {
    for_each_cell<CublasGpu>(p.m, p.n, StartProduct<T, Out>{p.c, p.c_stride, p.addend, p.bias});
  }
  if (p.k == 0) return;
  // They pass as void*, and must have the compute type. With beta = 0, c is not read.
  const Wide<T> alpha = 1;
  const Wide<T> beta = adds ? 1 : 0;
  check(cublasGemmEx_64(Context::get().blas(), operation(p.b), operation(p.a), p.n, p.m, p.k,  //
                        &alpha, p.b.data, data_type<T>, p.b.stride,                            //
                        p.a.data, data_type<T>, p.a.stride,                                    //
                        &beta, p.c, data_type<Out>, p.c_stride,                                //
                        compute_type<T>(), CUBLAS_GEMM_DEFAULT),
        "cublasGemmEx");
}

}  // namespace detail::cuda

/// Lets float products round their factors to TF32's 10 bits of fraction, for the tensor cores.
/// It is off by default, and holds for all threads.
inline void allow_tf32(bool allowed) { detail::cuda::tf32_allowed = allowed; }

template <class T, class Out>
struct Kernel<Products<T, Out>, CublasGpu> {
  static void run(const Products<T, Out>& products) {
    for (const Product<T, Out>& product : products.list) detail::cuda::multiply(product);
  }
};

}  // namespace hyperexpert
