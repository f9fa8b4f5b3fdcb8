#pragma once

// CUDA and cuBLAS statuses as errors, and owners for their handles.

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <type_traits>

#include "hyperexpert/core/error.hpp"

namespace hyperexpert::detail::cuda {

/// The runtime keeps a failure until it is read, and CUB would take it for its own.
inline void forget_failure() noexcept { static_cast<void>(cudaGetLastError()); }

inline bool means_no_driver(cudaError_t status) {
  return status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary;
}

inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  forget_failure();
  require(!means_no_driver(status), "no CUDA driver is installed, or it is too old for CUDA ",
          CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10);
  require(status != cudaErrorNoDevice,
          "no CUDA device was found; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  fail(call, " failed: ", cudaGetErrorString(status));
}

inline void check(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  forget_failure();
  fail(call, " failed: ", cublasGetStatusString(status));
}

inline void check_allocation(cudaError_t status, const char* memory, std::size_t bytes) {
  if (status != cudaErrorMemoryAllocation) return check(status, "an allocation");
  forget_failure();
  fail("out of ", memory, " memory: could not allocate ", bytes, " bytes");
}

template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const noexcept { static_cast<void>(Destroy(handle)); }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using PinnedMemory = Owned<void*, cudaFreeHost>;

/// A lower priority goes first.
inline Stream make_stream(unsigned flags, int priority = 0) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, flags, priority), "cudaStreamCreateWithPriority");
  return Stream(stream);
}

inline Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  return Event(event);
}

inline PinnedMemory make_pinned(std::size_t bytes) {
  void* data = nullptr;
  check_allocation(cudaHostAlloc(&data, bytes, cudaHostAllocDefault), "pinned host", bytes);
  return PinnedMemory(data);
}

}  // namespace hyperexpert::detail::cuda
