// A plain column-major GEMM, which refuses what cuBLAS's documentation rules out.
// NOLINTBEGIN(readability-identifier-naming): cuBLAS's names

#include <cublas_v2.h>

#include <algorithm>
#include <vector>

#include "hyperexpert/core/scalar.hpp"

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t mode = CUBLAS_DEFAULT_MATH;
  bool has_workspace = false;
};

namespace {

using hyperexpert::bfloat16;
using hyperexpert::Index;
using hyperexpert::Wide;

/// op(data), a matrix [rows, columns].
struct Operand {
  const void* data;
  cublasOperation_t op;
  Index rows;
  Index columns;
  Index leading;
  const void* const* listed = nullptr;  // in a grouped call: where on the device `data` is

  Operand looked_up() const {
    if (listed == nullptr) return *this;
    emulator::require_device_memory(static_cast<const void*>(listed), sizeof data);
    if (reinterpret_cast<std::uintptr_t>(*listed) % 16 != 0)
      emulator::violation("a matrix of a grouped product is not aligned");
    return {*listed, op, rows, columns, leading};
  }

  Index stored_rows() const { return op == CUBLAS_OP_N ? rows : columns; }
  Index stored_columns() const { return op == CUBLAS_OP_N ? columns : rows; }
  bool valid() const {
    return rows >= 0 && columns >= 0 && leading >= std::max<Index>(1, stored_rows());
  }

  /// A dense column-major copy.
  template <class T>
  std::vector<Wide<T>> read() const {
    std::vector<Wide<T>> dense(rows * columns);
    for (Index j = 0; j < stored_columns() && !dense.empty(); ++j) {
      const T* column = static_cast<const T*>(data) + j * leading;
      emulator::require_device_memory(column, stored_rows() * sizeof(T));
      for (Index i = 0; i < stored_rows(); ++i) {
        dense[op == CUBLAS_OP_N ? j * rows + i : i * rows + j] = column[i];
      }
    }
    return dense;
  }
};

template <class T, class Out>
void gemm(cudaStream_t stream, const void* alpha_pointer, Operand a, Operand b,
          const void* beta_pointer, Operand c) {
  using A = Wide<T>;
  const A alpha = *static_cast<const A*>(alpha_pointer);
  const A beta = *static_cast<const A*>(beta_pointer);
  emulator::enqueue(stream, [=]() mutable {
    for (Operand* operand : {&a, &b, &c}) *operand = operand->looked_up();
    const std::vector<A> left = a.read<T>();
    const std::vector<A> right = b.read<T>();
    const std::vector<A> before = c.read<Out>();
    for (Index j = 0; j < c.columns; ++j) {
      std::vector<A> sums(c.rows);
      for (Index l = 0; l < a.columns; ++l) {
        for (Index i = 0; i < c.rows; ++i) sums[i] += left[l * a.rows + i] * right[j * b.rows + l];
      }
      Out* column = static_cast<Out*>(const_cast<void*>(c.data)) + j * c.leading;
      for (Index i = 0; i < c.rows; ++i) {
        const A kept = beta == 0 ? 0 : beta * before[j * c.rows + i];
        column[i] = static_cast<Out>(alpha * sums[i] + kept);
      }
    }
  });
}

cublasStatus_t dispatch(cublasHandle_t handle, const void* alpha, const Operand& left,
                        cudaDataType a_type, const Operand& right, cudaDataType b_type,
                        const void* beta, const Operand& result, cudaDataType c_type,
                        cublasComputeType_t compute) {
  if (!left.valid() || !right.valid() || !result.valid()) return CUBLAS_STATUS_INVALID_VALUE;
  if (!handle->has_workspace) emulator::violation("cuBLAS has no workspace, and may allocate");
  if (handle->mode == CUBLAS_DEFAULT_MATH) emulator::violation("cuBLAS may sum in bfloat16");
  if (compute == CUBLAS_COMPUTE_32F_FAST_TF32) ++emulator::counts.tf32_products;

  const struct {
    cublasComputeType_t compute;
    cudaDataType in;
    cudaDataType out;
    decltype(&gemm<float, float>) run;
  } supported[] = {
      {CUBLAS_COMPUTE_32F, CUDA_R_16BF, CUDA_R_16BF, gemm<bfloat16, bfloat16>},
      {CUBLAS_COMPUTE_32F, CUDA_R_16BF, CUDA_R_32F, gemm<bfloat16, float>},
      {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_32F, gemm<float, float>},
      {CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F, CUDA_R_32F, gemm<float, float>},
      {CUBLAS_COMPUTE_64F, CUDA_R_64F, CUDA_R_64F, gemm<double, double>},
  };
  for (const auto& row : supported) {
    if (row.compute == compute && row.in == a_type && row.in == b_type && row.out == c_type) {
      row.run(handle->stream, alpha, left, right, beta, result);
      return CUBLAS_STATUS_SUCCESS;
    }
  }
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "an unsupported value or parameter"
                                               : "the requested functionality is not supported";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->has_workspace = false;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, std::size_t /*bytes*/) {
  if (reinterpret_cast<std::uintptr_t>(workspace) % 256 != 0) return CUBLAS_STATUS_INVALID_VALUE;
  handle->has_workspace = true;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t op_a,
                               cublasOperation_t op_b, Index m, Index n, Index k, const void* alpha,
                               const void* a, cudaDataType a_type, Index lda, const void* b,
                               cudaDataType b_type, Index ldb, const void* beta, void* c,
                               cudaDataType c_type, Index ldc, cublasComputeType_t compute,
                               cublasGemmAlgo_t /*algorithm*/) {
  const Operand left{a, op_a, m, k, lda};
  const Operand right{b, op_b, k, n, ldb};
  const Operand result{c, CUBLAS_OP_N, m, n, ldc};
  return dispatch(handle, alpha, left, a_type, right, b_type, beta, result, c_type, compute);
}

/// The steps count elements. The products may run in any order, so their results must lie apart.
cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, Index m, Index n,
    Index k, const void* alpha, const void* a, cudaDataType a_type, Index lda, long long a_step,
    const void* b, cudaDataType b_type, Index ldb, long long b_step, const void* beta, void* c,
    cudaDataType c_type, Index ldc, long long c_step, Index count, cublasComputeType_t compute,
    cublasGemmAlgo_t /*algorithm*/) {
  if (count < 0) return CUBLAS_STATUS_INVALID_VALUE;
  if (count > 1 && m > 0 && n > 0 && c_step < (n - 1) * ldc + m)
    emulator::violation("the results of a batched product overlap");
  emulator::counts.batched_multiply_adds += count * m * n * k;
  const auto at = [](const void* first, cudaDataType type, Index elements) {
    const Index bytes = type == CUDA_R_16BF ? 2 : type == CUDA_R_32F ? 4 : 8;
    return static_cast<const char*>(first) + elements * bytes;
  };
  for (Index i = count - 1; i >= 0; --i) {
    const cublasStatus_t status =
        dispatch(handle, alpha, {at(a, a_type, i * a_step), op_a, m, k, lda}, a_type,
                 {at(b, b_type, i * b_step), op_b, k, n, ldb}, b_type, beta,
                 {at(c, c_type, i * c_step), CUBLAS_OP_N, m, n, ldc}, c_type, compute);
    if (status != CUBLAS_STATUS_SUCCESS) return status;
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmGroupedBatchedEx_64(
    cublasHandle_t handle, const cublasOperation_t* op_a, const cublasOperation_t* op_b,
    const Index* m, const Index* n, const Index* k, const void* alpha, const void* const* a,
    cudaDataType a_type, const Index* lda, const void* const* b, cudaDataType b_type,
    const Index* ldb, const void* beta, void* const* c, cudaDataType c_type, const Index* ldc,
    Index groups, const Index* group_sizes, cublasComputeType_t compute) {
  if (a_type != c_type) return CUBLAS_STATUS_NOT_SUPPORTED;
  ++emulator::counts.grouped_products;
  const Index bytes = compute == CUBLAS_COMPUTE_64F ? sizeof(double) : sizeof(float);
  for (Index g = 0; g < groups; ++g) {
    for (Index i = 0; i < group_sizes[g]; ++i) {
      const cublasStatus_t status =
          dispatch(handle, static_cast<const char*>(alpha) + g * bytes,
                   {nullptr, op_a[g], m[g], k[g], lda[g], a++}, a_type,
                   {nullptr, op_b[g], k[g], n[g], ldb[g], b++}, b_type,
                   static_cast<const char*>(beta) + g * bytes,
                   {nullptr, CUBLAS_OP_N, m[g], n[g], ldc[g], c++}, c_type, compute);
      if (status != CUBLAS_STATUS_SUCCESS) return status;
    }
  }
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-identifier-naming)
