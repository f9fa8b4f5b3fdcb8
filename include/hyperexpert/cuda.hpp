#pragma once

// The GPU back end, hx::CublasGpu. Compile with `nvcc -std=c++20 -x cu` and link cuBLAS.

#if !defined(__CUDACC__) && !defined(HX_EMULATED_CUDA)
#error "<hyperexpert/cuda.hpp> needs nvcc: name the file .cu, or pass -x cu"
#endif

#include "hyperexpert/backend/cuda/attention.hpp"
#include "hyperexpert/backend/cuda/cublas_gpu.hpp"
#include "hyperexpert/backend/cuda/product.hpp"
#include "hyperexpert/backend/cuda/rows.hpp"
#include "hyperexpert/backend/cuda/sort.hpp"
#include "hyperexpert/backend/cuda/sparse_products.hpp"
#include "hyperexpert/expert.hpp"
