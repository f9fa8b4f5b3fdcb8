#pragma once

// Small products inside a block of warp_lanes × block_warps threads, through shared memory. The
// block owns `tile` rows of one matrix, `warp_rows` to a warp, and meets `tile` rows of another.

#include "hyperexpert/backend/cuda/block.hpp"

namespace hyperexpert::detail::cuda {

inline constexpr int tile = warp_lanes;
inline constexpr int warp_rows = tile / block_warps;
inline constexpr int span_tiles = 4;
inline constexpr int span = span_tiles * tile;  // the columns of a result that fit in registers

/// A row-major matrix that reads as zero beyond its edges.
template <class T>
struct Padded {
  const T* data;
  Index rows;
  Index width;
  Index stride;

  __device__ Wide<T> operator()(Index row, Index column) const {
    return row < rows && column < width ? widen(data[row * stride + column]) : 0;
  }
};

/// Where, in the block's tile, the calling warp's row r lies.
__device__ inline int own_row(int r) { return static_cast<int>(threadIdx.y) * warp_rows + r; }

template <class A>
struct Tiles {
  using Tile = A[tile][tile + 1];  // the odd stride spreads a column over all banks

  Tile own;
  Tile other;

  /// dots[r] = a[a_first + own_row(r)] · b[b_first + lane]
  template <class T>
  __device__ void dot_rows(A (&dots)[warp_rows], const Padded<T>& a, Index a_first,
                           const Padded<T>& b, Index b_first) {
    for (A& dot : dots) dot = 0;
#pragma unroll 1
    for (Index left = 0; left < a.width; left += tile) {
      __syncthreads();
      load(own, a, a_first, left);
      load(other, b, b_first, left);
      __syncthreads();
#pragma unroll 4
      for (int i = 0; i < tile; ++i) {
        for (int r = 0; r < warp_rows; ++r) dots[r] += own[own_row(r)][i] * other[threadIdx.x][i];
      }
    }
  }

  /// sums[t][r] += Σ over the lanes j of (j's weights[r]) · b[b_first + j, left + t · tile + lane]
  template <class T>
  __device__ void add_rows(A (&sums)[span_tiles][warp_rows], const A (&weights)[warp_rows],
                           const Padded<T>& b, Index b_first, Index left) {
    __syncthreads();
    for (int r = 0; r < warp_rows; ++r) own[own_row(r)][threadIdx.x] = weights[r];
#pragma unroll
    for (int t = 0; t < span_tiles; ++t) {
      if (left + Index{t} * tile >= b.width) break;
      if (t > 0) __syncthreads();
      load(other, b, b_first, left + Index{t} * tile);
      __syncthreads();
#pragma unroll 4
      for (int j = 0; j < tile; ++j) {
        for (int r = 0; r < warp_rows; ++r)
          sums[t][r] += own[own_row(r)][j] * other[j][threadIdx.x];
      }
    }
  }

 private:
  template <class T>
  __device__ static void load(Tile& to, const Padded<T>& from, Index first, Index left) {
    A values[warp_rows];  // all loads go out before the first store
    for (int r = 0; r < warp_rows; ++r) values[r] = from(first + own_row(r), left + threadIdx.x);
    for (int r = 0; r < warp_rows; ++r) to[own_row(r)][threadIdx.x] = values[r];
  }
};

}  // namespace hyperexpert::detail::cuda
