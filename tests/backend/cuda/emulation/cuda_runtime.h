#pragma once

// The part of the CUDA runtime that the back end uses.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming, performance-enum-size)

#include <cstddef>
#include <cstring>

#include "emulator.hpp"

constexpr int CUDART_VERSION = 13000;

#define __global__
#define __device__
#define __shared__ static  // one block runs at a time
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned width = 1, unsigned height = 1, unsigned depth = 1)
      : x(width), y(height), z(depth) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

inline void __syncwarp() { emulator::warp_barrier(); }
inline void __syncthreads() { emulator::block_barrier(); }

inline int atomicAdd(int* to, int value) { return (*to += value) - value; }

template <class T>
T __shfl_xor_sync(unsigned /*members*/, T value, int lane_mask) {
  unsigned long long bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits, lane_mask);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorStubLibrary,
  cudaErrorInsufficientDriver,
  cudaErrorNoDevice
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum { cudaStreamDefault, cudaStreamNonBlocking, cudaEventDisableTiming, cudaHostAllocDefault };
enum {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMemoryPoolsSupported,
  cudaDevAttrPciDomainId,
  cudaDevAttrPciBusId,
  cudaDevAttrPciDeviceId,
  cudaMemPoolAttrReleaseThreshold
};
enum { cudaMemAllocationTypePinned = 1, cudaMemLocationTypeDevice };

using cudaStream_t = CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
using cudaMemPool_t = struct CUmemPoolHandle_st*;

struct cudaMemPoolProps {
  int allocType;
  struct {
    int type, id;
  } location;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t status);

cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* index);
cudaError_t cudaSetDevice(int index);
cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int index);
cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total);

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties);
cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool);
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, int attribute, void* value);
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, std::size_t bytes_to_keep);
cudaError_t cudaMalloc(void** data, std::size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream);
cudaError_t cudaFreeAsync(void* data, cudaStream_t stream);
cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned flags);
cudaError_t cudaFreeHost(void* data);
cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

namespace emulator {
cudaError_t launch(const cudaLaunchConfig_t& config, std::function<void()> kernel);
}

template <class Body, class Count>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Body, Count),
                               Body body, Count count) {
  static_assert(std::is_trivially_copyable_v<Body> && sizeof(Body) + sizeof(Count) <= 4096);
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&body);
  emulator::require_no_host_pointer(&body, sizeof body);
#endif
  return emulator::launch(*config, [=] { kernel(body, count); });
}

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming, performance-enum-size)
