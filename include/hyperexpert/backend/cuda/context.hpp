#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <utility>

#include "hyperexpert/backend/cuda/staging.hpp"
#include "hyperexpert/core/backend.hpp"

namespace hyperexpert::detail::cuda {

/// What a thread has to itself. When the thread ends, the next new one takes its context over: one
/// is slow to make, and at exit CUDA may be gone before it could be destroyed.
class Context {
 public:
  cudaStream_t stream = Device::get().stream();
  Staging uploads;
  Staging arguments;  // apart, so that a short list does not take a batch's page

  /// The calling thread's context. The device is current on return.
  static Context& get() {
    Device::get().make_current();
    thread_local Context* mine = nullptr;
    if (mine == nullptr) {
      mine = take();
      thread_local const Lease lease{mine};
      mine->clear_fault();
    }
    return *mine;
  }

  /// Made on first use, as it loads cuBLAS's kernels.
  cublasHandle_t blas() {
    if (!blas_) make_blas();
    return blas_.get();
  }

  /// Device memory for the work that is queued before the next call.
  void* scratch(std::size_t bytes) {
    if (!scratch_ || bytes > scratch_bytes_) {
      const std::size_t larger = std::max(bytes, 2 * scratch_bytes_);
      scratch_ = make_device_memory(larger);
      scratch_bytes_ = larger;
    }
    return scratch_.get();
  }

  Fault* fault() const { return static_cast<Fault*>(fault_.get()); }

  /// Waits for all queued work, copies the bytes to the host, and throws what this thread's kernels
  /// have raised.
  void read(void* to, const void* from, std::size_t bytes) {
    check(cudaMemcpyAsync(raised_.get(), fault(), sizeof(Fault), cudaMemcpyDeviceToHost, stream),
          "cudaMemcpyAsync");
    if (bytes > 0) {
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "cudaMemcpyAsync");
    }
    check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
    const Fault raised = *static_cast<const Fault*>(raised_.get());
    if (raised.describe == nullptr) return;
    clear_fault();
    throw Error(raised.describe(raised));
  }

 private:
  struct Idle {
    std::mutex mutex;
    Context* first = nullptr;
  };

  struct Lease {
    Context*& context;

    ~Lease() {
      const std::lock_guard lock(idle().mutex);
      context->next_idle_ = idle().first;
      idle().first = std::exchange(context, nullptr);
    }
  };

  static Idle& idle() {
    static Idle& immortal = *new Idle;
    return immortal;
  }

  static Context* take() {
    const std::lock_guard lock(idle().mutex);
    Context*& first = idle().first;
    return first != nullptr ? std::exchange(first, first->next_idle_) : new Context;
  }

  void clear_fault() const {
    check(cudaMemsetAsync(fault(), 0, sizeof(Fault), stream), "cudaMemsetAsync");
  }

  void make_blas() {
    constexpr std::size_t workspace_bytes = std::size_t{32} << 20;  // what cuBLAS asks on Hopper
    blas_workspace_ = make_device_memory(workspace_bytes);
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle), "cublasCreate");
    decltype(blas_) owned(handle);
    // In this order: setting the stream resets the workspace.
    check(cublasSetStream(handle, stream), "cublasSetStream");
    check(cublasSetWorkspace(handle, blas_workspace_.get(), workspace_bytes), "cublasSetWorkspace");
    // Or a sum that is split along k may be finished in bfloat16.
    check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
          "cublasSetMathMode");
    blas_ = std::move(owned);
  }

  DeviceMemory fault_ = make_device_memory(sizeof(Fault));
  PinnedMemory raised_ = make_pinned(sizeof(Fault));
  DeviceMemory scratch_;
  std::size_t scratch_bytes_ = 0;
  DeviceMemory blas_workspace_;
  Owned<cublasHandle_t, cublasDestroy> blas_;
  Context* next_idle_ = nullptr;
};

}  // namespace hyperexpert::detail::cuda
