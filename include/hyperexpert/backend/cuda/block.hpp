#pragma once

// The block-level primitives: a launch, barriers, and reductions across lanes.

#include "hyperexpert/backend/cuda/context.hpp"
#include "hyperexpert/core/math.hpp"

namespace hyperexpert::detail::cuda {

inline constexpr int warp_lanes = 32;
inline constexpr int block_warps = 8;
inline constexpr int block_lanes = block_warps * warp_lanes;

template <class Body>
__global__ void __launch_bounds__(block_lanes) run_blocks(Body body, Index count) {
  for (Index block = blockIdx.x; block < count; block += gridDim.x) body(block);
}

/// Queues body(block) for block < count, each on `lanes` × `teams` threads. The grid is some waves
/// of resident blocks, which take the rest in turn, so the count has no limit.
template <class Body>
void launch(Index count, int lanes, int teams, const Body& body) {
  if (count <= 0) return;
  cudaLaunchConfig_t config{};
  config.stream = Context::get().stream;
  const Index blocks = smaller(count, 64 * Device::get().multiprocessors());
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(static_cast<unsigned>(lanes), static_cast<unsigned>(teams));
  check(cudaLaunchKernelEx(&config, run_blocks<Body>, body, count), "a kernel's launch");
}

struct Add {
  template <class A>
  __device__ A operator()(A a, A b) const {
    return a + b;
  }
};

/// A NaN on the right is left out.
struct Larger {
  template <class A>
  __device__ A operator()(A a, A b) const {
    return b > a ? b : a;
  }
};

/// Joins the values of a warp's lanes, in a fixed order. Every lane gets the result.
template <class A, class Join>
__device__ A across_warp(A value, Join join) {
  for (int distance = warp_lanes / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(0xffffffffU, value, distance));
  }
  return value;
}

/// The same for a block of block_lanes × 1 threads.
template <class A, class Join>
__device__ A across_block(A value, Join join) {
  __shared__ A of_warp[block_warps];
  value = across_warp(value, join);
  if (threadIdx.x % warp_lanes == 0) of_warp[threadIdx.x / warp_lanes] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < block_warps; ++warp) value = join(value, of_warp[warp]);
  __syncthreads();  // before the next call writes
  return value;
}

}  // namespace hyperexpert::detail::cuda
