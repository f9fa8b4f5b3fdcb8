#pragma once

#include "hyperexpert/backend/cuda/block.hpp"

namespace hyperexpert::detail::cuda {

/// The team of core/kernels/launch.hpp on a GPU: the threads along a block's x axis, which are one
/// warp or the whole block. Which it is is a run-time fact, so that a body is compiled once.
/// Neighbouring lanes take neighbouring elements.
///
/// A call that writes lies between two barriers: every lane may read, outside the calls, what the
/// last one wrote and what the next will overwrite.
class Team {
 public:
  static constexpr bool moves_packs = true;  // in core/kernels/array_loops.hpp

  struct RankedByte {
    int byte;
    int above;  // how many are larger,
    int equal;  // and how many equal
  };

  template <class F>
  __device__ static void for_each(Index n, const F& f) {
    barrier();
#pragma unroll 1
    for (Index i = threadIdx.x; i < n; i += blockDim.x) f(i);
    barrier();
  }

  template <class F>
  __device__ static auto sum(Index n, const F& f) {
    using A = decltype(f(Index{}));
    return reduce(n, f, A{0}, Add{});
  }

  template <class F>
  __device__ static auto max(Index n, const F& f) {
    using A = decltype(f(Index{}));
    return reduce(n, f, -infinity<A>, Larger{});
  }

  template <class F, class Emit>
  __device__ static void column_sums(Index rows, Index n, const F& f, const Emit& emit) {
    for_each(n, [&](Index i) {
      decltype(f(Index{}, Index{})) total = 0;
#pragma unroll 4
      for (Index row = 0; row < rows; ++row) total += f(row, i);
      emit(i, total);
    });
  }

  template <class F>
  __device__ static void once(const F& f) {
    barrier();
    if (threadIdx.x == 0) f();
    barrier();
  }

  /// The rank-th largest of the bytes f(i), counted from 1, in one pass. A negative f(i) is left
  /// out.
  template <class F>
  __device__ static RankedByte ranked_byte(Index n, Index rank, const F& f) {
    constexpr int bytes = 256;
    __shared__ int of_team[block_warps][bytes];
    int* counts = of_team[threadIdx.y];
    for_each(bytes, [&](Index byte) { counts[byte] = 0; });
    for_each(n, [&](Index i) {
      const int byte = f(i);
      if (byte >= 0) atomicAdd(counts + byte, 1);
    });
    // Each warp bisects the counts by itself.
    const auto at_least = [&](int least) {
      int count = 0;
      for (int byte = least + static_cast<int>(threadIdx.x) % warp_lanes; byte < bytes;
           byte += warp_lanes) {
        count += counts[byte];
      }
      return across_warp(count, Add{});
    };
    RankedByte found{0, 0, 0};
    for (int bit = bytes / 2; bit > 0; bit /= 2) {
      const int count = at_least(found.byte + bit);
      if (count >= rank) {
        found.byte += bit;
      } else {
        found.above = count;
      }
    }
    found.equal = counts[found.byte];
    return found;
  }

 private:
  __device__ static bool is_warp() { return blockDim.x == warp_lanes; }

  __device__ static void barrier() {
    if (is_warp()) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  /// Four terms at a time, so that their loads are in flight together.
  template <class A, class F, class Join>
  __device__ static A reduce(Index n, const F& f, A result, Join join) {
    const Index lanes = blockDim.x;
    Index i = threadIdx.x;
#pragma unroll 1
    for (; i + 3 * lanes < n; i += 4 * lanes) {
      const A terms[] = {f(i), f(i + lanes), f(i + 2 * lanes), f(i + 3 * lanes)};
      for (const A term : terms) result = join(result, term);
    }
#pragma unroll 1
    for (; i < n; i += lanes) result = join(result, f(i));
    return is_warp() ? across_warp(result, join) : across_block(result, join);
  }
};

}  // namespace hyperexpert::detail::cuda
