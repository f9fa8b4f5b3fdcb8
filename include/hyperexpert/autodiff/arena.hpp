#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <vector>

#include "hyperexpert/core/storage.hpp"

namespace hyperexpert::detail {

inline constexpr std::size_t smallest_arena_block = std::size_t{4} << 20;  // of a tape's values

/// Host memory for an arena, on any back end.
class HostBlock {
 public:
  explicit HostBlock(std::size_t bytes) : data_(::operator new(bytes, alignment)) {}
  HostBlock(const HostBlock&) = delete;
  HostBlock& operator=(const HostBlock&) = delete;
  ~HostBlock() { ::operator delete(data_, alignment); }

  void* data() const { return data_; }

 private:
  static constexpr std::align_val_t alignment{64};
  void* data_;
};

/// A bump allocator. Blocks are only ever appended, so a sequence of requests that it has served
/// once is served again from the same places, with no allocation.
template <class Block, std::size_t SmallestBlock>
class Arena {
 public:
  struct Mark {
    std::size_t block = 0;
    std::size_t used = 0;
  };

  HX_OUTLINE void* allocate(std::size_t bytes) {
    bytes = (bytes + alignment - 1) / alignment * alignment;
    while (top_.block < blocks_.size() && top_.used + bytes > blocks_[top_.block].bytes) {
      top_ = {top_.block + 1, 0};
    }
    if (top_.block == blocks_.size()) grow(bytes);
    void* data = static_cast<std::byte*>(blocks_[top_.block].memory->data()) + top_.used;
    top_.used += bytes;
    return data;
  }

  Mark mark() const { return top_; }
  void rewind(Mark mark = {}) { top_ = mark; }

 private:
  static constexpr std::size_t alignment = 256;  // what cuBLAS needs for its fastest kernels

  struct Entry {
    std::unique_ptr<Block> memory;
    std::size_t bytes;
  };

  /// Geometric growth bounds the waste when shapes grow step by step.
  HX_COLD void grow(std::size_t bytes) {
    bytes = std::max({bytes, SmallestBlock, total_ / 2});
    blocks_.push_back({std::make_unique<Block>(bytes), bytes});
    total_ += bytes;
  }

  std::vector<Entry> blocks_;
  std::size_t total_ = 0;
  Mark top_;
};

}  // namespace hyperexpert::detail
