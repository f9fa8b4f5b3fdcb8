#pragma once

#include <algorithm>
#include <atomic>
#include <concepts>
#include <span>
#include <vector>

#include "hyperexpert/backend/cuda/rows.hpp"
#include "hyperexpert/core/int8_matrix.hpp"
#include "hyperexpert/core/kernels/array_loops.hpp"
#include "hyperexpert/core/kernels/primitives.hpp"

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

template <class T, class Out>
bool adds(const Product<T, Out>& p) {
  return p.addend != nullptr || p.bias != nullptr;
}

template <class T, class Out>
bool has_terms(const Product<T, Out>& p) {
  return p.m > 0 && p.n > 0 && p.k > 0;
}

template <class T, class Out>
void start(const Product<T, Out>& p) {
  const bool started = p.addend == p.c && p.bias == nullptr;
  if (p.m > 0 && p.n > 0 && !started && (adds(p) || p.k == 0))
    for_each_cell<CublasGpu>(p.m, p.n, StartProduct<T, Out>{p.c, p.c_stride, p.addend, p.bias});
}

/// cuBLAS is column-major, so it sees each of our matrices transposed, and computes cᵀ = bᵀ aᵀ.
template <class T, class Out>
void multiply(const Product<T, Out>& p) {
  // They pass as void*, and must have the compute type. With beta = 0, c is not read.
  const Wide<T> alpha = 1;
  const Wide<T> beta = adds(p) ? 1 : 0;
  check(cublasGemmEx_64(Context::get().blas(), operation(p.b), operation(p.a), p.n, p.m, p.k,  //
                        &alpha, p.b.data, data_type<T>, p.b.stride,                            //
                        p.a.data, data_type<T>, p.a.stride,                                    //
                        &beta, p.c, data_type<Out>, p.c_stride,                                //
                        compute_type<T>(), CUBLAS_GEMM_DEFAULT),
        "cublasGemmEx");
}

/// cuBLAS has no product with 8-bit groups, so b is widened first, some of its columns at a time.
template <class T, class Out>
void multiply_widened(const Product<T, Out>& whole) {
  const Index step = round_up(ceil_div(Index{1} << 25, whole.k), 64);
  for (Index column = 0; column < whole.n; column += step) {
    Product<T, Out> p = block_of(whole, 0, whole.m, column, step);
    const Index width = p.b.transposed ? p.k : p.n;
    T* wide = static_cast<T*>(Context::get().scratch(bytes_of<T>(p.n * p.k)));
    for_each_cell<CublasGpu>(p.n * p.k / width, width,
                             WidenInt8<T>{p.b.int8, p.b.stride, width, wide});
    p.b = {wide, width, p.b.transposed};
    multiply(p);
  }
}

#if CUBLAS_VERSION >= 120500

/// Whether there are many, each too small to fill the GPU, and aligned as one call needs them.
template <class T>
bool suits_one_call(std::span<const Product<T>> list) {
  const auto suits = [](const Product<T>& p) {
    return !has_terms(p) ||
           (!p.b.int8 && p.m * p.n * p.k <= Index{1} << 30 && are_packs(p.a.stride, p.a.data) &&
            are_packs(p.b.stride, p.b.data) && are_packs(p.c_stride, p.c));
  };
  return std::count_if(list.begin(), list.end(), has_terms<T, T>) >= 8 &&
         std::all_of(list.begin(), list.end(), suits);
}

/// The same for a list, such as an MoE layer's. Each product is a group of its own.
template <class T>
void multiply_together(std::span<const Product<T>> list) {
  std::vector<cublasOperation_t> op_a, op_b;
  std::vector<Index> m, n, k, lda, ldb, ldc;
  std::vector<Wide<T>> beta;
  std::vector<const void*> a, b, c;
  for (const Product<T>& p : list) {
    if (!has_terms(p)) continue;
    op_a.push_back(operation(p.a)), op_b.push_back(operation(p.b));
    m.push_back(p.m), n.push_back(p.n), k.push_back(p.k);
    lda.push_back(p.a.stride), ldb.push_back(p.b.stride), ldc.push_back(p.c_stride);
    a.push_back(p.a.data), b.push_back(p.b.data), c.push_back(p.c);
    beta.push_back(adds(p) ? 1 : 0);
  }
  const std::size_t count = m.size();
  const std::vector<Wide<T>> alpha(count, 1);
  const std::vector<Index> group_sizes(count, 1);
  const auto* places = Context::get().arguments.send<const void*>(3 * count, [&](const void** to) {
    for (const auto* side : {&a, &b, &c}) to = std::copy(side->begin(), side->end(), to);
  });
  check(cublasGemmGroupedBatchedEx_64(
            Context::get().blas(), op_b.data(), op_a.data(), n.data(), m.data(), k.data(),
            alpha.data(), places + count, data_type<T>, ldb.data(), places, data_type<T>,
            lda.data(), beta.data(), const_cast<void* const*>(places + 2 * count), data_type<T>,
            ldc.data(), static_cast<Index>(count), group_sizes.data(), compute_type<T>()),
        "cublasGemmGroupedBatchedEx");
}

#endif

}  // namespace detail::cuda

/// Lets float products round their factors to TF32's 10 bits of fraction, for the tensor cores.
/// It is off by default, and holds for all threads.
inline void allow_tf32(bool allowed) { detail::cuda::tf32_allowed = allowed; }

template <class T, class Out>
struct Kernel<Products<T, Out>, CublasGpu> {
  static void run(const Products<T, Out>& products) {
    namespace gpu = detail::cuda;
    for (const Product<T, Out>& product : products.list) gpu::start(product);
#if CUBLAS_VERSION >= 120500
    if constexpr (std::same_as<T, Out>) {
      if (gpu::suits_one_call<T>(products.list)) return gpu::multiply_together<T>(products.list);
    }
#endif
    for (const Product<T, Out>& product : products.list) {
      if (!gpu::has_terms(product)) continue;
      product.b.int8 ? gpu::multiply_widened(product) : gpu::multiply(product);
    }
  }
};

}  // namespace hyperexpert
