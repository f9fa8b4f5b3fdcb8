// Device memory: one range of addresses, which is mapped only while queued work runs.

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <string_view>
#include <utility>

#include "emulator.hpp"

namespace emulator {
namespace {

constexpr std::size_t gap = 256;  // also the alignment

struct Heap {
  char* base = static_cast<char*>(
      mmap(nullptr, memory_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  std::map<char*, std::size_t> extents;
  std::map<CUstream_st*, std::deque<std::pair<char*, std::size_t>>> queued_frees;

  /// mprotect takes time for every page.
  Heap() { madvise(base, memory_bytes, MADV_HUGEPAGE); }

  bool holds(const void* data) const { return data >= base && data < base + memory_bytes; }
};

Heap& heap() {
  static Heap& immortal = *new Heap;
  return immortal;
}

}  // namespace

void* reserve(std::size_t bytes, CUstream_st* stream) {
  if (bytes > memory_bytes) return nullptr;
  const std::size_t extent = (bytes / gap + 2) * gap;
  char* first_fit = heap().base;
  for (const char* tried = nullptr; tried != first_fit;) {
    for (const auto& [start, taken] : heap().extents) {
      if (first_fit + extent <= start) break;
      first_fit = std::max(first_fit, start + taken);
    }
    tried = first_fit;
    for (const auto& [owner, frees] : heap().queued_frees) {
      if (owner == stream) continue;
      for (const auto& [start, taken] : frees) {
        if (start < first_fit + extent) first_fit = std::max(first_fit, start + taken);
      }
    }
  }
  const std::size_t end = static_cast<std::size_t>(first_fit - heap().base) + extent;
  if (end > memory_bytes) return nullptr;
  heap().extents[first_fit] = extent;
  counts.held_bytes += static_cast<long>(extent);
  counts.most_held_bytes = std::max<long>(counts.most_held_bytes, counts.held_bytes);
  return first_fit;
}

std::size_t unreserve(void* data, CUstream_st* stream) {
  const auto found = heap().extents.extract(static_cast<char*>(data));
  if (found.empty()) violation("memory was freed that is not allocated");
  if (stream != nullptr) heap().queued_frees[stream].emplace_back(found.key(), found.mapped());
  counts.held_bytes -= static_cast<long>(found.mapped());
  return found.mapped();
}

void finish_free(CUstream_st* stream) { heap().queued_frees[stream].pop_front(); }

void fence(void* data, std::size_t bytes, std::size_t extent) {
  __asan_poison_memory_region(data, extent);
  __asan_unpoison_memory_region(data, bytes);
  std::memset(data, 0xff, bytes);
}

void open_memory(bool open) {
  if (mprotect(heap().base, memory_bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
    violation("mprotect failed");
  }
}

void require_device_memory(const void* data, std::size_t bytes) {
  if (!heap().holds(data)) violation("a pointer is not to device memory");
  if (__asan_region_is_poisoned(const_cast<void*>(data), bytes) != nullptr) {
    violation("an access is outside its allocation");
  }
}

void require_no_host_pointer(const void* argument, std::size_t bytes) {
  for (std::size_t at = 0; at + sizeof(void*) <= bytes; at += sizeof(void*)) {
    void* word = nullptr;
    std::memcpy(static_cast<void*>(&word), static_cast<const char*>(argument) + at, sizeof word);
    const auto address = reinterpret_cast<std::uintptr_t>(word);
    if (address >> 40 == 0 || address >> 47 != 0 || heap().holds(word)) continue;
    const std::string_view kind = __asan_locate_address(word, nullptr, 0, nullptr, nullptr);
    if (kind == "heap" || kind == "stack") violation("a kernel was given a host pointer");
  }
}

}  // namespace emulator
