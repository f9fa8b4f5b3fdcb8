#pragma once

// A GPU on the host, for tests. This folder stands in for the CUDA toolkit's headers, so the back
// end compiles unchanged with g++, under AddressSanitizer. It is as strict as a GPU may be:
//
//   - queued work runs as late as possible, when the host waits for it;
//   - every thread of a block runs on its own stack, and is switched only at a barrier;
//   - device memory has its exact size, starts as NaNs, and is out of the host's reach.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

struct CUstream_st;  // NOLINT(readability-identifier-naming): CUDA's name

namespace emulator {

/// What the host has asked for so far.
struct Counts {
  std::atomic<long> allocations;  // device and pinned
  std::atomic<long> waits;        // for work that had not yet run
  std::atomic<long> launches;     // of our own kernels
  std::atomic<long> tf32_products;
  std::atomic<long> grouped_products;
  std::atomic<long> batched_multiply_adds;  // in cuBLAS's strided batches
  std::atomic<long> all_reduces;
  std::atomic<long> uploaded_bytes;
  std::atomic<long> downloaded_bytes;
  std::atomic<long> held_bytes;  // of device memory, now
  std::atomic<long> most_held_bytes;
};
inline Counts counts;

/// While set, the pool refuses all requests. Trimming it, once queued frees have run, clears it.
inline std::atomic<bool> pool_is_fragmented;

/// Tells this process's GPU from another's.
inline int pci_bus = 0;

inline constexpr std::size_t memory_bytes = std::size_t{4} << 30;

/// Reports what would be undefined behaviour on a GPU, and ends the process.
[[noreturn]] void violation(const char* what);

void enqueue(CUstream_st* stream, std::function<void()> work);

/// While a thread holds this, the CUDA calls of all others wait.
std::unique_lock<std::recursive_mutex> lock();

// memory.cpp

/// Null if there is no room. What a stream frees is free at once for that stream, and for others
/// after `finish_free`.
void* reserve(std::size_t bytes, CUstream_st* stream = nullptr);
std::size_t unreserve(void* data, CUstream_st* stream = nullptr);
void finish_free(CUstream_st* stream);
/// Makes `bytes` usable and full of NaNs, and the rest up to `extent` unusable.
void fence(void* data, std::size_t bytes, std::size_t extent);
void open_memory(bool open);
void require_device_memory(const void* data, std::size_t bytes);
void require_no_host_pointer(const void* argument, std::size_t bytes);

// ranks.cpp

/// Runs the body as rank 0 here and as rank 1 in a copy of this process. True if both return true.
bool on_two_ranks(const std::function<bool(int rank)>& body);
enum class Wire : std::uint8_t { host, nccl };
/// Returns what the other rank passes to its matching call.
std::string swap(Wire wire, const std::string& own);

// lanes.cpp

void run_grid(unsigned blocks, unsigned lanes, unsigned teams, const std::function<void()>& kernel);
void warp_barrier();
void block_barrier();
unsigned long long exchange(unsigned long long value, int lane_mask);

}  // namespace emulator
