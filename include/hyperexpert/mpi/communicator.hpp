#pragma once

// Of this folder, only session.hpp includes <mpi.h>: a loop written against a Communicator also
// builds and runs without MPI, as one rank.

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert {

class Communicator;

namespace detail {

template <class Link>
const Link* link_of(const Communicator& ranks);

class Collectives {
 public:
  Collectives() = default;
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual void sum(DType dtype, void* values, Index count) const = 0;
  virtual void broadcast(void* bytes, Index count) const = 0;
  virtual std::shared_ptr<const Collectives> split(int color) const = 0;
  virtual std::shared_ptr<const Collectives> node() const = 0;

  mutable std::optional<std::shared_ptr<void>> link;  // see link_of
};

}  // namespace detail

/// One rank's rows of a global batch.
struct Share {
  Index first = 0;
  Index count = 0;      // 0 where there are more ranks than rows
  double fraction = 0;  // of the batch: the weight of a mean over these rows in the global mean
};

/// A handle to a group of processes. Apart from rank, size and share, every rank of the group must
/// make the same calls in the same order, from the thread that started MPI.
class Communicator {
 public:
  /// This process alone, with no MPI.
  Communicator() = default;
  explicit Communicator(std::shared_ptr<const detail::Collectives> group)
      : group_(std::move(group)) {}

  int rank() const { return group_ ? group_->rank() : 0; }
  int size() const { return group_ ? group_->size() : 1; }

  /// Consecutive rows for each rank; the first `batch % size` ranks take one more than the rest.
  Share share(Index batch) const {
    require(batch > 0, "share: the batch must be at least 1, but is ", batch);
    const Index each = batch / size();
    const Index larger = batch % size();
    const Index count = each + (rank() < larger ? 1 : 0);
    return {rank() * each + std::min<Index>(rank(), larger), count,
            static_cast<double>(count) / static_cast<double>(batch)};
  }

  /// The ranks that give the same color, in their present order.
  Communicator split(int color) const {
    require(color >= 0, "split: the color must not be negative, but is ", color);
    return group_ ? Communicator(group_->split(color)) : *this;
  }

  /// The ranks on this machine. A rank's place among them can choose its GPU.
  Communicator node() const { return group_ ? Communicator(group_->node()) : *this; }

  /// Replaces each value on the host by its sum over the ranks.
  template <Element T, std::size_t Extent>
    requires std::is_arithmetic_v<T>
  void sum(std::span<T, Extent> values) const {
    if (size() > 1) group_->sum(dtype_of<T>, values.data(), std::ssize(values));
  }

  double sum(double value) const {
    sum(std::span(&value, 1));
    return value;
  }

  /// Whether any rank passes true.
  bool any(bool flag) const { return sum(flag ? 1 : 0) > 0; }

  /// Returns once every rank has called it.
  void barrier() const { sum(0); }

  /// Replaces the values on the host by those of rank 0.
  template <class T, std::size_t Extent>
    requires std::is_trivially_copyable_v<T>
  void broadcast(std::span<T, Extent> values) const {
    if (size() > 1) group_->broadcast(values.data(), static_cast<Index>(values.size_bytes()));
  }

 private:
  template <class Link>
  friend const Link* detail::link_of(const Communicator& ranks);

  std::shared_ptr<const detail::Collectives> group_;
};

/// A back end's own connection between several ranks, or null if it can make none. The first call
/// makes it, and is a collective. It lasts as long as the group.
template <class Link>
const Link* detail::link_of(const Communicator& ranks) {
  auto& link = ranks.group_->link;
  if (!link) link = Link::connect(ranks);
  return static_cast<const Link*>(link->get());
}

}  // namespace hyperexpert
