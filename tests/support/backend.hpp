#pragma once

// The back end that the portable suites run on: the GPU where nvcc or the emulator builds them.

#include "support/check.hpp"

#if defined(__CUDACC__) || defined(HX_EMULATED_CUDA)
#define HX_TEST_GPU
#include "hyperexpert/cuda.hpp"
#endif

#ifdef HX_EMULATED_CUDA
#include "fenced_arena.hpp"
#endif

namespace support {

#ifdef HX_TEST_GPU
using Backend = hx::CublasGpu;
#else
using Backend = hx::EigenCpu;
#endif

}  // namespace support
