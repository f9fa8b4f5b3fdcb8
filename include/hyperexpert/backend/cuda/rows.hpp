#pragma once

#include <algorithm>
#include <new>

#include "hyperexpert/backend/cuda/cublas_gpu.hpp"
#include "hyperexpert/backend/cuda/team.hpp"
#include "hyperexpert/core/kernels/launch.hpp"

namespace hyperexpert {
namespace detail::cuda {

/// A block's teams lie along its y axis, and each takes a row.
template <class Body>
struct RowsOfBlock {
  Body body;
  Index count;

  __device__ void operator()(Index block) const {
    const Index row = block * blockDim.y + threadIdx.y;
    if (row < count) body(Team{}, row);
  }
};

/// Several bodies as one, whose rows are numbered through.
template <class Body>
struct Concatenated {
  struct Part {
    Index first_row;
    Body body;
  };

  const Part* parts;
  Index count;

  __device__ void operator()(Team team, Index row) const {
    Index low = 0;
    for (Index high = count; high - low > 1;) {
      const Index middle = (low + high) / 2;
      (parts[middle].first_row <= row ? low : high) = middle;
    }
    const Part part = parts[low];  // a local copy stays in registers: no store can alias it
    part.body(team, row - part.first_row);
  }
};

}  // namespace detail::cuda

/// A narrow row gets a warp, and a wide one a block. The choice depends on the width alone, so a
/// row's sums do not depend on how many rows there are.
template <class Body>
struct Kernel<Rows<Body>, CublasGpu> {
  static void run(const Rows<Body>& rows) {
    namespace gpu = detail::cuda;
    if (rows.count <= 0) return;
    const int lanes = rows.width <= gpu::block_lanes ? gpu::warp_lanes : gpu::block_lanes;
    const auto teams = static_cast<int>(detail::smaller(gpu::block_lanes / lanes, rows.count));
    gpu::launch(detail::ceil_div(rows.count, teams), lanes, teams,
                gpu::RowsOfBlock<Body>{rows.body, rows.count});
  }
};

/// One launch, which reads the list from the device: it may be longer than a kernel's arguments.
template <class Body>
struct Kernel<RowsBatch<Body>, CublasGpu> {
  static void run(const RowsBatch<Body>& batch) {
    using Whole = detail::cuda::Concatenated<Body>;
    using Part = typename Whole::Part;
    if (batch.parts.empty()) return;
    Index count = 0;
    Index width = 0;
    const auto* parts =
        detail::cuda::Context::get().arguments.send<Part>(batch.parts.size(), [&](Part* list) {
          for (const Rows<Body>& part : batch.parts) {
            new (list++) Part{count, part.body};
            count += part.count;
            width = std::max(width, part.width);
          }
        });
    for_each_row<CublasGpu>(count, width, Whole{parts, std::ssize(batch.parts)});
  }
};

}  // namespace hyperexpert
