#pragma once

// An arena hands out pieces of large blocks, which would hide an overrun. The emulated GPU's arenas
// put a fence behind every piece.

#include "hyperexpert/autodiff/arena.hpp"
#include "hyperexpert/backend/cuda/cublas_gpu.hpp"

namespace emulator {

struct Block : hyperexpert::detail::Storage<hyperexpert::CublasGpu> {
  using Storage::Storage;
};

}  // namespace emulator

namespace hyperexpert::detail {

template <std::size_t SmallestBlock>
class Arena<Storage<CublasGpu>, SmallestBlock> : public Arena<emulator::Block, SmallestBlock> {
 public:
  void* allocate(std::size_t bytes) {
    const std::size_t extent = (bytes / 256 + 2) * 256;
    void* data = Arena<emulator::Block, SmallestBlock>::allocate(extent);
    emulator::enqueue(cuda_stream(), [=] { emulator::fence(data, bytes, extent); });
    return data;
  }
};

}  // namespace hyperexpert::detail
