#pragma once

// What all threads share: one device, its memory pool, and one stream. With one stream, work runs
// in the order of its calls whichever threads make them, so a tensor passes between threads as it
// does on a CPU, and memory that one thread frees is safe for another to take. Only a thread
// in Context::Aside has a stream of its own.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "hyperexpert/backend/cuda/status.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert::detail::cuda {

class Device {
 public:
  /// The first call chooses the device; by default, the calling thread's current one. It is never
  /// destroyed, because static tensors may outlive any other static.
  static Device& get(std::optional<int> wanted = {}) {
    static Device& immortal = *new Device(wanted);
    return immortal;
  }

  int index() const { return index_; }
  cudaStream_t stream() const { return own_stream() != nullptr ? own_stream() : stream_.get(); }
  std::size_t total_memory() const { return total_memory_; }
  Index multiprocessors() const { return multiprocessors_; }

  /// While it is set, the calling thread's work and memory are in this stream's order.
  static cudaStream_t& own_stream() {
    thread_local cudaStream_t own = nullptr;
    return own;
  }

  /// The current device belongs to the thread, and the program may have changed it.
  void make_current() const { check(cudaSetDevice(index_), "cudaSetDevice"); }

  /// With a pool, in the stream's order, so neither this nor `release` waits for the device.
  void* allocate(std::size_t bytes) const {
    make_current();
    void* data = nullptr;
    const auto attempt = [&, size = std::max<std::size_t>(bytes, 1)] {
      return pool_ ? cudaMallocFromPoolAsync(&data, size, pool_.get(), stream())
                   : cudaMalloc(&data, size);
    };
    cudaError_t status = attempt();
    if (status == cudaErrorMemoryAllocation && pool_) {
      forget_failure();
      trim();  // the pool may hold enough, in pieces
      status = attempt();
    }
    check_allocation(status, "GPU", bytes);
    return data;
  }

  /// The pool gives back only what the host has seen freed.
  void trim() const {
    if (!pool_) return;
    make_current();
    check(cudaStreamSynchronize(stream()), "cudaStreamSynchronize");
    check(cudaMemPoolTrimTo(pool_.get(), 0), "cudaMemPoolTrimTo");
  }

  /// It fails only if the device has, which the next call reports, or the process is exiting.
  void release(void* data) const noexcept {
    cudaError_t status = cudaSetDevice(index_);
    if (status == cudaSuccess)
      status = pool_ ? cudaFreeAsync(data, stream()) : cudaStreamSynchronize(stream());
    if (status == cudaSuccess && !pool_) status = cudaFree(data);
    if (status != cudaSuccess) forget_failure();
  }

 private:
  explicit Device(std::optional<int> wanted) : index_(choose(wanted)) {
    make_current();
    std::size_t free = 0;
    check(cudaMemGetInfo(&free, &total_memory_), "cudaMemGetInfo");
    check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, index_),
          "cudaDeviceGetAttribute");
    // A blocking stream: what the program puts on CUDA's default stream is ordered with it.
    stream_ = make_stream(cudaStreamDefault);

    int has_pools = 0;  // some virtual GPUs and drivers have none
    check(cudaDeviceGetAttribute(&has_pools, cudaDevAttrMemoryPoolsSupported, index_),
          "cudaDeviceGetAttribute");
    if (has_pools == 0) return;
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = index_;
    cudaMemPool_t pool = nullptr;
    check(cudaMemPoolCreate(&pool, &properties), "cudaMemPoolCreate");
    pool_.reset(pool);
    // Otherwise every wait hands the freed memory back to the driver.
    std::uint64_t keep = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep),
          "cudaMemPoolSetAttribute");
  }

  static int choose(std::optional<int> wanted) {
    int count = 0;
    check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
    int index = wanted.value_or(0);
    if (!wanted) check(cudaGetDevice(&index), "cudaGetDevice");
    require(0 <= index && index < count, "there is no CUDA device ", index,
            ": the devices are 0 to ", count - 1);
    return index;
  }

  int index_;
  int multiprocessors_ = 0;
  std::size_t total_memory_ = 0;
  Stream stream_;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
};

inline cudaError_t release_to_pool(void* data) noexcept {
  Device::get().release(data);
  return cudaSuccess;
}

using DeviceMemory = Owned<void*, release_to_pool>;

inline DeviceMemory make_device_memory(std::size_t bytes) {
  return DeviceMemory(Device::get().allocate(bytes));
}

}  // namespace hyperexpert::detail::cuda
