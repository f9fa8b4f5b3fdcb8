#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace cub {

struct DeviceRadixSort {
  /// A stable sort by the keys' bits first_bit … end_bit − 1. Null scratch asks for its size.
  template <class Key, class Value>
  static cudaError_t SortPairs(  // NOLINT(readability-identifier-naming): CUB's name
      void* scratch, std::size_t& scratch_bytes, const Key* keys, Key* sorted_keys,
      const Value* values, Value* sorted_values, std::int64_t count, int first_bit, int end_bit,
      cudaStream_t stream) {
    const auto size = static_cast<std::size_t>(count);
    const std::size_t needed = size * (sizeof(Key) + sizeof(Value)) + 255;
    if (scratch == nullptr) scratch_bytes = needed;
    if (scratch_bytes < needed) return cudaErrorInvalidValue;
    if (scratch == nullptr) return cudaSuccess;
    emulator::enqueue(stream, [=] {
      emulator::require_device_memory(scratch, needed);
      std::memset(scratch, 0xff, needed);
      const auto digits = [&](std::size_t i) {
        return (keys[i] & ((std::uint64_t{1} << end_bit) - 1)) >> first_bit;
      };
      std::vector<std::size_t> order(size);
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(),
                       [&](std::size_t a, std::size_t b) { return digits(a) < digits(b); });
      for (std::size_t i = 0; i < size; ++i) {
        sorted_keys[i] = keys[order[i]];
        sorted_values[i] = values[order[i]];
      }
    });
    return cudaSuccess;
  }
};

}  // namespace cub
