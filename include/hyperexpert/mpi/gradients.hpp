#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/mpi/communicator.hpp"

namespace hyperexpert {
namespace detail {

/// Copies between a gradient on the back end and its widened values on the host. The conversion
/// runs on the back end.
template <class B, class T>
void move_wide(void* gradient, Wide<T>* host, Index count, bool to_host) {
  using A = Wide<T>;
  auto* narrow = static_cast<T*>(gradient);
  if constexpr (B::is_host) {
    to_host ? convert<B>(host, narrow, count) : convert<B>(narrow, host, count);
  } else {
    Recorder<B>& recorder = inference_recorder<B>();
    const Scope<B> scratch(recorder);
    A* wide = workspace<A>(recorder, count);
    if (to_host) {
      convert<B>(wide, narrow, count);
      B::download(host, wide, bytes_of<A>(count));
    } else {
      B::upload(wide, host, bytes_of<A>(count));
      convert<B>(narrow, wide, count);
    }
  }
}

/// Gathers gradients on the host until they fill a message. Each thread keeps its own, so that a
/// steady loop allocates nothing.
template <class A>
class Bucket {
 public:
  using Move = void (*)(void* gradient, A* host, Index count, bool to_host);

  static Bucket& of_thread() {
    thread_local Bucket bucket;
    return bucket;
  }

  void open(Index bytes) {
    capacity_ = std::max(bytes / Index{sizeof(A)}, Index{1});
    used_ = 0;
    pieces_.clear();
  }

  template <class B, class T>
  void add(const Communicator& ranks, T* gradient, Index size) {
    for (Index count = 0; size > 0; gradient += count, size -= count) {
      if constexpr (B::is_host && std::same_as<T, A>) {
        if (size >= large) {
          count = std::min(size, capacity_);
          ranks.sum(std::span(gradient, static_cast<std::size_t>(count)));
          continue;
        }
      }
      count = std::min(size, capacity_ - used_);
      pack(gradient, count, move_wide<B, T>);
      if (used_ == capacity_) flush(ranks);
    }
  }

  void flush(const Communicator& ranks) {
    ranks.sum(std::span(values_.data(), static_cast<std::size_t>(used_)));
    for (const Piece& piece : pieces_)
      piece.move(piece.gradient, values_.data() + piece.first, piece.count, false);
    used_ = 0;
    pieces_.clear();
  }

 private:
  /// From this size a message of its own costs less than two copies.
  static constexpr Index large = Index{1} << 15;

  struct Piece {
    void* gradient;
    Index first;
    Index count;
    Move move;
  };

  void pack(void* gradient, Index count, Move move) {
    if (std::ssize(values_) < used_ + count)
      values_.resize(static_cast<std::size_t>(used_ + count));
    move(gradient, values_.data() + used_, count, true);
    pieces_.push_back({gradient, used_, count, move});
    used_ += count;
  }

  std::vector<A> values_;
  std::vector<Piece> pieces_;
  Index capacity_ = 1;
  Index used_ = 0;
};

}  // namespace detail

/// Replaces each gradient by its sum over the ranks, taken in Wide<T>, in messages of at most
/// `bucket_bytes`. A parameter with a gradient on any rank gets it on all; one with none keeps
/// none. Clip afterwards, and the norm is the global one.
template <class M>
void all_reduce_gradients(const Communicator& ranks, const M& module,
                          Index bucket_bytes = Index{4} << 20) {
  detail::require_positive("all_reduce_gradients", "bucket_bytes", bucket_bytes);
  if (ranks.size() == 1) return;

  thread_local std::vector<std::int32_t> holders;  // for each parameter, the ranks with a gradient
  holders.clear();
  detail::for_each_parameter_path(module, [&](const auto& /*path*/, const auto& parameter) {
    holders.push_back(parameter.has_grad() ? 1 : 0);
  });
  ranks.sum(std::span(holders));

  detail::Bucket<float>::of_thread().open(bucket_bytes);
  detail::Bucket<double>::of_thread().open(bucket_bytes);
  std::size_t next = 0;
  detail::for_each_parameter_path(module, [&]<class B, class T>(const auto& /*path*/,
                                                                Parameter<B, T>& parameter) {
    if (holders[next++] == 0) return;
    const Sink<T> gradient = parameter.grad_sink();
    if (!gradient.accumulate) B::zero(gradient.data, detail::bytes_of<T>(parameter.size()));
    detail::Bucket<Wide<T>>::of_thread().template add<B>(ranks, gradient.data, parameter.size());
  });
  detail::Bucket<float>::of_thread().flush(ranks);
  detail::Bucket<double>::of_thread().flush(ranks);
}

}  // namespace hyperexpert
