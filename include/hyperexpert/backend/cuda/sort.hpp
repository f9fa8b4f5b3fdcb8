#pragma once

#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cub/device/device_radix_sort.cuh>

#include "hyperexpert/backend/cuda/rows.hpp"
#include "hyperexpert/core/kernels/primitives.hpp"

namespace hyperexpert {
namespace detail::cuda {

/// A key outside the range becomes key_count, and so sorts behind all the runs.
struct SortInput {
  SortByKey op;
  std::uint32_t* keys;
  Index* positions;

  HX_KERNEL void operator()(Index i) const {
    const Index key = op.keys[i];
    keys[i] = static_cast<std::uint32_t>(key >= 0 && key < op.key_count ? key : op.key_count);
    positions[i] = i;
  }
};

/// A key's run starts at its lower bound among the sorted keys.
struct RunStarts {
  SortByKey op;
  const std::uint32_t* sorted;

  HX_KERNEL void operator()(Index key) const {
    Index low = 0;
    for (Index high = op.size; low < high;) {
      const Index middle = (low + high) / 2;
      if (sorted[middle] < key) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    op.starts[key] = low;
  }
};

}  // namespace detail::cuda

/// CUB's radix sort, which is stable, over the bits that the keys use. This is a template so that
/// only a program that sorts compiles CUB's kernels.
template <std::same_as<detail::SortByKey> Op>
struct Kernel<Op, CublasGpu> {
  static void run(const Op& op) {
    namespace gpu = detail::cuda;
    using Key = std::uint32_t;
    if (op.size == 0) return zero_starts(op);
    gpu::Context& context = gpu::Context::get();
    const auto size = static_cast<std::size_t>(op.size);
    const auto bits = static_cast<int>(std::bit_width(static_cast<Key>(op.key_count) | 1U));
    std::size_t cub_bytes = 0;
    const auto sort = [&](void* cub_scratch, const Key* keys, Key* sorted, const Index* positions) {
      gpu::check(cub::DeviceRadixSort::SortPairs(cub_scratch, cub_bytes, keys, sorted, positions,
                                                 op.order, op.size, 0, bits, context.stream),
                 "cub::DeviceRadixSort::SortPairs");
    };
    sort(nullptr, nullptr, nullptr, nullptr);  // only sets cub_bytes

    // CUB aligns its own part.
    auto* positions =
        static_cast<Index*>(context.scratch(size * (sizeof(Index) + 2 * sizeof(Key)) + cub_bytes));
    auto* keys = reinterpret_cast<Key*>(positions + size);
    Key* sorted = keys + size;
    for_each_element<CublasGpu>(op.size, gpu::SortInput{op, keys, positions});
    sort(sorted + size, keys, sorted, positions);
    for_each_element<CublasGpu>(op.key_count + 1, gpu::RunStarts{op, sorted});
  }

 private:
  static void zero_starts(const Op& op) {
    CublasGpu::zero(op.starts, static_cast<std::size_t>(op.key_count + 1) * sizeof(Index));
  }
};

}  // namespace hyperexpert
