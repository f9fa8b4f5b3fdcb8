#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>

#include "hyperexpert/backend/cuda/staging.hpp"
#include "hyperexpert/core/backend.hpp"

namespace hyperexpert::detail::cuda {

/// What a thread has to itself. When the thread ends, the next new one takes its context over: one
/// is slow to make, and at exit CUDA may be gone before it could be destroyed.
class Context {
 public:
  static constexpr std::size_t workspace_bytes = std::size_t{32} << 20;  // cuBLAS's, on Hopper

  cudaStream_t stream = Device::get().stream();
  Staging uploads;
  Staging arguments;  // apart, so that a short list does not take a batch's page

  /// The calling thread's context. The device is current on return.
  static Context& get() {
    Device::get().make_current();
    if (aside() != nullptr) return *aside();
    thread_local Context* mine = nullptr;
    if (mine == nullptr) {
      mine = shared_idle().take();
      if (mine == nullptr) mine = new Context;
      thread_local const Lease lease{mine};
      mine->clear_fault();
    }
    return *mine;
  }

  /// While it lives, the calling thread has a context with a stream of its own, whose kernels go
  /// before the shared stream's. Its end waits for that stream.
  class Aside {
   public:
    Aside() {
      Device::get().make_current();
      Context* context = aside_idle().take();
      if (context == nullptr) context = make_with_own_stream();
      context->clear_fault();
      aside() = context;
      Device::own_stream() = context->stream;
    }
    Aside(const Aside&) = delete;
    Aside& operator=(const Aside&) = delete;

    ~Aside() {
      if (cudaStreamSynchronize(aside()->stream) != cudaSuccess) forget_failure();
      Device::own_stream() = nullptr;
      aside_idle().give(std::exchange(aside(), nullptr));
    }
  };

  /// Made on first use, as it loads cuBLAS's kernels.
  cublasHandle_t blas() {
    if (!blas_) make_blas();
    return blas_.get();
  }

  /// Device memory for the work that is queued before the next call.
  void* scratch(std::size_t bytes) {
    if (!scratch_ || bytes > scratch_bytes_) {
      const std::size_t larger = std::max(bytes, scratch_bytes_ + scratch_bytes_ / 8);
      scratch_.reset();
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

    Context* take() {
      const std::lock_guard lock(mutex);
      return first != nullptr ? std::exchange(first, first->next_idle_) : nullptr;
    }

    void give(Context* context) {
      const std::lock_guard lock(mutex);
      context->next_idle_ = std::exchange(first, context);
    }
  };

  struct Lease {
    Context*& context;

    ~Lease() { shared_idle().give(std::exchange(context, nullptr)); }
  };

  static Idle& shared_idle() {
    static Idle& immortal = *new Idle;
    return immortal;
  }

  static Idle& aside_idle() {
    static Idle& immortal = *new Idle;
    return immortal;
  }

  static Context*& aside() {
    thread_local Context* context = nullptr;
    return context;
  }

  /// Its memory is allocated in the order of that stream.
  static Context* make_with_own_stream() {
    Stream own = make_stream(cudaStreamNonBlocking, -1);
    Device::own_stream() = own.get();
    try {
      auto context = std::make_unique<Context>();
      context->own_stream_ = std::move(own);
      Device::own_stream() = nullptr;
      return context.release();
    } catch (...) {
      Device::own_stream() = nullptr;
      throw;
    }
  }

  void clear_fault() const {
    check(cudaMemsetAsync(fault(), 0, sizeof(Fault), stream), "cudaMemsetAsync");
  }

  void make_blas() {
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
  Stream own_stream_;
  Context* next_idle_ = nullptr;
};

}  // namespace hyperexpert::detail::cuda
