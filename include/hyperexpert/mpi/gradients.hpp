#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/backend/cpu/eigen_cpu.hpp"
#include "hyperexpert/mpi/communicator.hpp"

namespace hyperexpert {
namespace detail {

/// Copies between a gradient on back end B and its widened values on Home. The conversion runs
/// on B.
template <class Home, class B, class T>
void move_wide(void* gradient, Wide<T>* values, Index count, bool gathering) {
  using A = Wide<T>;
  auto* narrow = static_cast<T*>(gradient);
  if constexpr (B::is_host == Home::is_host) {
    gathering ? convert<B>(values, narrow, count) : convert<B>(narrow, values, count);
  } else {
    Recorder<B>& recorder = inference_recorder<B>();
    const Scope<B> scratch(recorder);
    A* wide = workspace<A>(recorder, count);
    if (gathering) {
      convert<B>(wide, narrow, count);
      B::download(values, wide, bytes_of<A>(count));
    } else {
      B::upload(wide, values, bytes_of<A>(count));
      convert<B>(narrow, wide, count);
    }
  }
}

/// Gathers gradients on the back end Home until they fill a message. Each thread keeps its own, so
/// that a steady loop allocates nothing.
template <class Home, class A>
class Bucket {
 public:
  static Bucket& of_thread() {
    thread_local Bucket bucket;
    return bucket;
  }

  /// For no more than `total` values in all.
  void open(std::optional<Index> bytes, Index total) {
    constexpr Index usual = Index{Home::is_host ? 4 : 64} << 20;
    capacity_ = std::max(std::min(bytes.value_or(usual) / Index{sizeof(A)}, total), Index{1});
    used_ = 0;
    pieces_.clear();
  }

  template <class B, class T>
  void add(const Communicator& ranks, T* gradient, Index size) {
    for (Index count = 0; size > 0; gradient += count, size -= count) {
      if constexpr (B::is_host == Home::is_host && std::same_as<T, A>) {
        if (size >= large) {
          count = std::min(size, capacity_);
          sum(ranks, gradient, count);
          continue;
        }
      }
      count = std::min(size, capacity_ - used_);
      pack(gradient, count, move_wide<Home, B, T>);
      if (used_ == capacity_) flush(ranks);
    }
  }

  void flush(const Communicator& ranks) {
    if (used_ == 0) return;
    sum(ranks, values_.mutable_data(), used_);
    for (const Piece& piece : pieces_)
      piece.move(piece.gradient, values_.mutable_data() + piece.first, piece.count, false);
    used_ = 0;
    pieces_.clear();
  }

 private:
  using Move = void (*)(void* gradient, A* values, Index count, bool gathering);

  /// From this size a message of its own costs less than two copies.
  static constexpr Index large = Index{1} << (Home::is_host ? 15 : 20);

  struct Piece {
    void* gradient;
    Index first;
    Index count;
    Move move;
  };

  static void sum(const Communicator& ranks, A* values, Index count) {
    if constexpr (Home::is_host) {
      ranks.sum(std::span(values, static_cast<std::size_t>(count)));
    } else {
      link_of<typename Home::Link>(ranks)->sum(values, count);
    }
  }

  void pack(void* gradient, Index count, Move move) {
    if (allocated_ < capacity_) {
      values_ = Tensor<Home, A>::uninitialized({capacity_});
      allocated_ = capacity_;
    }
    move(gradient, values_.mutable_data() + used_, count, true);
    pieces_.push_back({gradient, used_, count, move});
    used_ += count;
  }

  Tensor<Home, A> values_;
  std::vector<Piece> pieces_;
  Index allocated_ = 0;
  Index capacity_ = 1;
  Index used_ = 0;
};

/// use(bucket, parameter) for each parameter. The bucket is on the parameter's back end if that
/// links the ranks itself, and otherwise on the host.
template <class M, class Use>
void for_each_with_bucket(const Communicator& ranks, const M& module, const Use& use) {
  for_each_parameter_path(module,
                          [&]<class B, class T>(const auto& /*path*/, Parameter<B, T>& parameter) {
                            if constexpr (requires { typename B::Link; }) {
                              if (link_of<typename B::Link>(ranks) != nullptr)
                                return use(Bucket<B, Wide<T>>::of_thread(), parameter);
                            }
                            use(Bucket<EigenCpu, Wide<T>>::of_thread(), parameter);
                          });
}

}  // namespace detail

/// Replaces each gradient by its sum over the ranks, taken in Wide<T>, in messages of at most
/// `bucket_bytes`: by default 4 MiB through MPI, and 64 MiB through NCCL. A parameter with a
/// gradient on any rank gets it on all; one with none keeps none. Clip afterwards, and the norm is
/// the global one.
template <class M>
void all_reduce_gradients(const Communicator& ranks, const M& module,
                          std::optional<Index> bucket_bytes = {}) {
  if (bucket_bytes) detail::require_positive("all_reduce_gradients", "bucket_bytes", *bucket_bytes);
  if (ranks.size() == 1) return;

  thread_local std::vector<std::int32_t> holders;  // for each parameter, the ranks with a gradient
  holders.clear();
  Index total = 0;
  detail::for_each_parameter_path(module, [&](const auto& /*path*/, const auto& parameter) {
    holders.push_back(parameter.has_grad() ? 1 : 0);
    total += parameter.size();
  });
  ranks.sum(std::span(holders));

  detail::for_each_with_bucket(
      ranks, module, [&](auto& bucket, auto& /*parameter*/) { bucket.open(bucket_bytes, total); });
  std::size_t next = 0;
  detail::for_each_with_bucket(ranks, module,
                               [&]<class B, class T>(auto& bucket, Parameter<B, T>& parameter) {
                                 if (holders[next++] == 0) return;
                                 const Sink<T> gradient = parameter.grad_sink();
                                 if (!gradient.accumulate)
                                   B::zero(gradient.data, detail::bytes_of<T>(parameter.size()));
                                 bucket.template add<B>(ranks, gradient.data, parameter.size());
                               });
  detail::for_each_with_bucket(ranks, module,
                               [&](auto& bucket, auto& /*parameter*/) { bucket.flush(ranks); });
}

}  // namespace hyperexpert
