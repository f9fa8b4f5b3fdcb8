#pragma once

#include <atomic>
#include <cstdint>

#include "hyperexpert/core/config.hpp"

namespace hyperexpert::detail {

/// Counts a tape's clears. The counters are recycled and never freed, so a variable can read its
/// tape's counter, and find that it has expired, even when the tape is gone.
class Epoch {
 public:
  using Counter = std::atomic<std::uint64_t>;

  Epoch() : cell_(claim()) {}
  Epoch(const Epoch&) = delete;
  Epoch& operator=(const Epoch&) = delete;

  ~Epoch() {
    advance();
    cell_->taken = false;
  }

  const Counter* counter() const { return &cell_->counter; }
  void advance() { cell_->counter.fetch_add(1, std::memory_order_relaxed); }

 private:
  struct Cell {
    Counter counter{0};
    std::atomic<bool> taken{true};
    Cell* next = nullptr;
  };

  /// The list only grows, and at its head, so it needs no lock.
  HX_COLD static Cell* claim() {
    static std::atomic<Cell*> head{nullptr};
    for (Cell* cell = head; cell != nullptr; cell = cell->next) {
      if (!cell->taken.exchange(true)) return cell;
    }
    auto* cell = new Cell;
    while (!head.compare_exchange_weak(cell->next, cell)) {
    }
    return cell;
  }

  Cell* cell_;
};

}  // namespace hyperexpert::detail
