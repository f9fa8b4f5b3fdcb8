#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <utility>

#include "hyperexpert/backend/cuda/device.hpp"

namespace hyperexpert::detail::cuda {

/// Carries bytes to the device while earlier kernels run. They go through a ring of pinned pages,
/// each with a twin on the device, on a stream of their own. The host waits only when it has come
/// round to a page that the device has not yet used.
class Staging {
 public:
  /// Sends the `count` > 0 values that fill(T*) writes, and returns their place on the device. Only
  /// work that is queued before the next call may read it.
  template <class T, class Fill>
  const T* send(std::size_t count, const Fill& fill) {
    const std::size_t offset = reserve(count * sizeof(T));
    fill(static_cast<T*>(at(host_.get(), offset)));
    return static_cast<const T*>(transfer(offset, count * sizeof(T)));
  }

  /// On the device, once it has sent so many bytes at once.
  static std::size_t memory_for(std::size_t bytes) { return pages * page_for(bytes); }

 private:
  static constexpr std::size_t pages = 4;  // two batches, each of inputs and targets
  static constexpr std::size_t smallest_page = std::size_t{1} << 20;
  static constexpr std::size_t alignment = 256;

  static std::size_t page_for(std::size_t bytes) {
    return std::max(std::bit_ceil(bytes), smallest_page);
  }

  static void* at(void* base, std::size_t offset) { return static_cast<std::byte*>(base) + offset; }

  std::size_t reserve(std::size_t bytes) {
    if (bytes > page_bytes_) grow(bytes);
    if (used_ + bytes > page_bytes_) turn_page();
    const std::size_t offset = page_ * page_bytes_ + used_;
    used_ += (bytes + alignment - 1) / alignment * alignment;
    return offset;
  }

  const void* transfer(std::size_t offset, std::size_t bytes) {
    const void* pinned = at(host_.get(), offset);
    void* twin = at(device_.get(), offset);
    check(cudaMemcpyAsync(twin, pinned, bytes, cudaMemcpyHostToDevice, copies_.get()),
          "cudaMemcpyAsync");
    check(cudaEventRecord(arrived_.get(), copies_.get()), "cudaEventRecord");
    check(cudaStreamWaitEvent(Device::get().stream(), arrived_.get(), 0), "cudaStreamWaitEvent");
    return twin;
  }

  void turn_page() {
    check(cudaEventRecord(consumed_[page_].get(), Device::get().stream()), "cudaEventRecord");
    const std::size_t next = (page_ + 1) % pages;
    check(cudaEventSynchronize(consumed_[next].get()), "cudaEventSynchronize");
    page_ = next;
    used_ = 0;
  }

  /// The wait ends all use of the old pages, and lets the other stream use the new ones.
  void grow(std::size_t bytes) {
    const std::size_t page_bytes = page_for(bytes);
    PinnedMemory host = make_pinned(pages * page_bytes);
    DeviceMemory device = make_device_memory(pages * page_bytes);
    check(cudaStreamSynchronize(Device::get().stream()), "cudaStreamSynchronize");
    host_ = std::move(host);
    device_ = std::move(device);
    page_bytes_ = page_bytes;
    used_ = 0;
  }

  Stream copies_ = make_stream(cudaStreamNonBlocking);
  Event arrived_ = make_event();
  std::array<Event, pages> consumed_{make_event(), make_event(), make_event(), make_event()};
  PinnedMemory host_;
  DeviceMemory device_;
  std::size_t page_bytes_ = 0;
  std::size_t page_ = 0;
  std::size_t used_ = 0;
};

}  // namespace hyperexpert::detail::cuda
