#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "hyperexpert/core/backend.hpp"

namespace hyperexpert {
namespace detail {

inline std::atomic<Index> allocations{0};

/// A back end's memory, owned or borrowed. The version counts writes, so that a tape can tell that
/// what it saved has changed, and an optimizer that its master copy is stale.
template <Backend B>
class Storage {
 public:
  explicit Storage(std::size_t bytes) : data_(B::allocate(bytes)), owned_(true) { ++allocations; }
  explicit Storage(void* borrowed) : data_(borrowed), owned_(false) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() {
    if (owned_) B::release(data_);
  }

  void* data() const { return data_; }
  std::uint64_t version() const { return version_.load(std::memory_order_relaxed); }
  void touch() { version_.fetch_add(1, std::memory_order_relaxed); }

 private:
  void* data_;
  bool owned_;
  std::atomic<std::uint64_t> version_{0};
};

}  // namespace detail

/// How many tensors, arena blocks and scratch buffers this process has allocated. A steady loop
/// leaves it alone.
inline Index allocation_count() { return detail::allocations.load(); }

}  // namespace hyperexpert
