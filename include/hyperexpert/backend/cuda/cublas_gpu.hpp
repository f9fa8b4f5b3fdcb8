#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "hyperexpert/backend/cuda/context.hpp"

#ifdef HYPEREXPERT_WITH_NCCL
#include "hyperexpert/backend/cuda/nccl.hpp"
#endif

namespace hyperexpert {

/// The GPU back end: cuBLAS for products, and our own kernels for the rest. Calls queue their work
/// and return; only `download` and `synchronize` wait for it.
struct CublasGpu {
  static constexpr bool is_host = false;
  static constexpr Index chunk = 2048;

#ifdef HYPEREXPERT_WITH_NCCL
  using Link = detail::cuda::NcclLink;  // sums between ranks, with no copy to the host
#endif

  static std::size_t total_memory() { return Device::get().total_memory(); }
  static void* allocate(std::size_t bytes) { return Device::get().allocate(bytes); }
  static void release(void* data) noexcept { Device::get().release(data); }

  /// The bytes that a thread keeps for its uploads, after one of this size.
  static Index staging_memory(Index upload) {
    const std::size_t piece = std::min(largest_piece, static_cast<std::size_t>(upload));
    return static_cast<Index>(detail::cuda::Staging::memory_for(piece));
  }

  /// The same with what it keeps for cuBLAS and for kernels' arguments.
  static Index own_memory(Index upload) {
    return staging_memory(upload) + staging_memory(0) + Index{Context::workspace_bytes};
  }

  static void zero(void* to, std::size_t bytes) {
    if (bytes == 0) return;
    detail::cuda::check(cudaMemsetAsync(to, 0, bytes, Context::get().stream), "cudaMemsetAsync");
  }

  /// The ranges may overlap, which CUDA's copy does not allow.
  static void copy(void* to, const void* from, std::size_t bytes) {
    if (bytes == 0 || to == from) return;
    const auto target = reinterpret_cast<std::uintptr_t>(to);
    const auto source = reinterpret_cast<std::uintptr_t>(from);
    if (target < source + bytes && source < target + bytes) {
      void* between = Context::get().scratch(bytes);
      copy_apart(between, from, bytes);
      from = between;
    }
    copy_apart(to, from, bytes);
  }

  static void upload(void* to, const void* from, std::size_t bytes) {
    for (std::size_t done = 0; done < bytes; done += largest_piece) {
      const std::size_t piece = std::min(largest_piece, bytes - done);
      const auto* sent = Context::get().uploads.send<std::byte>(piece, [&](std::byte* pinned) {
        std::memcpy(pinned, static_cast<const std::byte*>(from) + done, piece);
      });
      copy_apart(static_cast<std::byte*>(to) + done, sent, piece);
    }
  }

  static void download(void* to, const void* from, std::size_t bytes) {
    Context::get().read(to, from, bytes);
  }

  static void synchronize() { download(nullptr, nullptr, 0); }

  static Fault* fault() { return Context::get().fault(); }

  /// Looking would mean waiting, so the next `download` or `synchronize` throws instead.
  static void check_fault() {}

  /// A function for another thread to call. It runs `work` after all that has been queued until
  /// now, but beside what is queued later, and waits for it. Until then, nothing else may use the
  /// memory that `work` writes, or write what it reads.
  template <class Work>
  static auto beside_later_work(Work work) {
    cudaStream_t shared = Context::get().stream;
    detail::cuda::Event now = detail::cuda::make_event();
    detail::cuda::check(cudaEventRecord(now.get(), shared), "cudaEventRecord");
    return [work = std::move(work), earlier = std::move(now)] {
      const Context::Aside aside;
      detail::cuda::check(cudaStreamWaitEvent(Context::get().stream, earlier.get(), 0),
                          "cudaStreamWaitEvent");
      work();
      synchronize();
    };
  }

 private:
  using Context = detail::cuda::Context;
  using Device = detail::cuda::Device;

  static constexpr std::size_t largest_piece = std::size_t{64} << 20;  // bounds the pinned memory

  static void copy_apart(void* to, const void* from, std::size_t bytes) {
    detail::cuda::check(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, Context::get().stream),
        "cudaMemcpyAsync");
  }
};

/// The GPUs that this process can see: 0 if there is none, or no driver.
inline int cuda_device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice || detail::cuda::means_no_driver(status)) {
    detail::cuda::forget_failure();
    return 0;
  }
  detail::cuda::check(status, "cudaGetDeviceCount");
  return count;
}

/// Chooses the process's GPU. Call it before anything uses CublasGpu.
inline void set_cuda_device(int index) {
  const int in_use = detail::cuda::Device::get(index).index();
  require(in_use == index, "set_cuda_device: device ", index, " was asked for, but device ", in_use,
          " is already in use; a process has one GPU");
}

/// The stream that all work runs on, for kernels and events of your own.
inline cudaStream_t cuda_stream() { return detail::cuda::Context::get().stream; }

/// Waits for all work, and gives the pool's unused memory back to the driver.
inline void release_cuda_memory() { detail::cuda::Device::get().trim(); }

}  // namespace hyperexpert
