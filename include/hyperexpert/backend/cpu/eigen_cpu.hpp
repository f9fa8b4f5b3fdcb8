#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "hyperexpert/backend/cpu/cgroup.hpp"
#include "hyperexpert/core/storage.hpp"

namespace hyperexpert {

/// The CPU back end: kernels for x86-64 with AVX2 or AVX-512 and for 64-bit Arm, portable ones
/// elsewhere, and Eigen's product in double.
struct EigenCpu {
  static constexpr bool is_host = true;
  static constexpr Index chunk = 8192;
  static constexpr std::size_t huge_page = std::size_t{2} << 20;

  /// The machine's, or less in a container or a batch job.
  static std::size_t total_memory() {
    return detail::cpu::usable_memory(detail::cpu::cgroup_limits());
  }

  /// Large blocks ask for huge pages: a product walks thousands of rows at once, more 4 KiB pages
  /// than the TLB holds.
  static void* allocate(std::size_t bytes) {
    const bool huge = bytes >= huge_page;
    void* data = nullptr;
    require(posix_memalign(&data, huge ? huge_page : 64, bytes > 0 ? bytes : 1) == 0,
            "out of memory: could not allocate ", bytes, " bytes");
#ifdef MADV_HUGEPAGE
    if (huge) madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return data;
  }

  /// A hint for a small model's weights, which are too small for huge pages of their own but are
  /// all read for each token. Linux 6.1 moves the pages around them into huge ones where it can.
  static void settle([[maybe_unused]] const void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef __linux__
    constexpr int collapse = 25;  // MADV_COLLAPSE, which older headers lack
    if (bytes < huge_page / 16 || bytes >= 2 * huge_page) return;
    const auto first = reinterpret_cast<std::uintptr_t>(data);
    for (auto page = first / huge_page * huge_page; page < first + bytes; page += huge_page) {
      auto* start = reinterpret_cast<void*>(page);  // NOLINT(performance-no-int-to-ptr)
      madvise(start, huge_page, collapse);
    }
#endif
  }

  static void release(void* data) noexcept { std::free(data); }

  static void zero(void* to, std::size_t bytes) {
    if (bytes > 0) std::memset(to, 0, bytes);
  }

  static void copy(void* to, const void* from, std::size_t bytes) {
    if (bytes > 0) std::memmove(to, from, bytes);
  }

  static void upload(void* to, const void* from, std::size_t bytes) { copy(to, from, bytes); }
  static void download(void* to, const void* from, std::size_t bytes) { copy(to, from, bytes); }
  static void synchronize() {}

  static Fault* fault() {
    thread_local Fault pending;
    return &pending;
  }

  static void check_fault() {
    const Fault raised = std::exchange(*fault(), {});
    if (raised.describe != nullptr) throw Error(raised.describe(raised));
  }
};

namespace detail::cpu {

/// The calling thread's scratch for one purpose, named by the tag. It only grows.
template <class Tag, class T>
T* thread_scratch(Index count) {
  thread_local std::optional<Storage<EigenCpu>> buffer;
  thread_local Index room = -1;
  if (room < count) {
    room = -1;
    buffer.emplace(static_cast<std::size_t>(count) * sizeof(T));
    room = count;
  }
  return static_cast<T*>(buffer->data());
}

}  // namespace detail::cpu
}  // namespace hyperexpert
