#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <vector>

namespace hyperexpert::detail {

/// Counts a tape's clears. The counters are recycled and never freed, so a variable can read its
/// tape's counter, and find that it has expired, even when the tape is gone.
class Epoch {
 public:
  using Counter = std::atomic<std::uint64_t>;

  Epoch() {
    const std::lock_guard lock(pool().mutex);
    if (pool().idle.empty()) {
      pool().idle.reserve(pool().all.size() + 1);  // so that the destructor cannot throw
      counter_ = &pool().all.emplace_back(0);
    } else {
      counter_ = pool().idle.back();
      pool().idle.pop_back();
    }
  }

  Epoch(const Epoch&) = delete;
  Epoch& operator=(const Epoch&) = delete;

  ~Epoch() {
    advance();
    const std::lock_guard lock(pool().mutex);
    pool().idle.push_back(counter_);
  }

  const Counter* counter() const { return counter_; }
  void advance() { counter_->fetch_add(1, std::memory_order_relaxed); }

 private:
  struct Pool {
    std::mutex mutex;
    std::deque<Counter> all;
    std::vector<Counter*> idle;
  };

  static Pool& pool() {
    static Pool& immortal = *new Pool;  // tapes may be static, or belong to threads that exit late
    return immortal;
  }

  Counter* counter_ = nullptr;
};

}  // namespace hyperexpert::detail
