#pragma once

#include <algorithm>
#include <cstdint>
#include <future>
#include <utility>
#include <vector>

#include "hyperexpert/distill/order.hpp"
#include "hyperexpert/distill/scaling.hpp"

namespace hyperexpert::detail {

/// Tokens that are ready to train on.
template <class B, class T>
struct Batch {
  Tensor<B, T> input;       // [rows, d]
  Tensor<B, T> target;      // [rows, d]
  Tensor<B, float> weight;  // [rows]

  static Batch uninitialized(Index rows, Index width) {
    return {Tensor<B, T>::uninitialized({rows, width}), Tensor<B, T>::uninitialized({rows, width}),
            Tensor<B, float>::uninitialized({rows})};
  }
};

/// Scales each token into its slot of a window.
template <class T>
struct PrepareTokens {
  Index width;
  const float* x;
  const float* y;
  const Index* slots;
  const float* input_scale;
  float output_scale;
  TokenWeight weigh;
  T* input;
  T* target;
  float* weight;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index from = row * width;
    const Index to = slots[row] * width;
    const float energy = team.sum(width, [&](Index i) { return y[from + i] * y[from + i]; });
    team.once([&] { weight[slots[row]] = weigh(energy); });
    team.for_each(width, [&](Index i) {
      input[to + i] = static_cast<T>(x[from + i] * input_scale[i]);
      target[to + i] = static_cast<T>((y[from + i] - x[from + i]) * output_scale);
    });
  }
};

/// Which tokens a stream gives: of the steps from `first_step` to before `steps`, the rows from
/// `share_begin` to before `share_end` of each batch.
struct StreamPlan {
  std::uint64_t seed;
  Index buffer_bytes;
  Index batch;
  Index share_begin;
  Index share_end;
  Index first_step;
  Index steps;

  bool wants(Index position) const {
    const Index step = position / batch;
    const Index row = position % batch;
    return first_step <= step && step < steps && share_begin <= row && row < share_end;
  }
};

/// Training batches. While one half of the mixing buffer is in use, a thread fills the other, in
/// the final order and type, so that a batch is a plain copy.
template <class T>
class TokenStream {
 public:
  /// The cache and the scaling must outlive it.
  TokenStream(const Cache& cache, const Scaling& scaling, const StreamPlan& plan)
      : cache_(cache),
        scaling_(scaling),
        plan_(plan),
        split_(cache.rows()),
        // As if T were float, so that the order does not depend on it.
        order_(split_.training_count(),
               std::max<Index>(plan.buffer_bytes / (16 * cache.width()), 1), plan.seed),
        step_(plan.first_step),
        window_(order_.window_of(step_ * plan.batch) - 1),
        front_(Window::uninitialized(order_.window_size(), cache.width())),
        back_(Window::uninitialized(order_.window_size(), cache.width())) {
    fill_in_background();
  }
  TokenStream(const TokenStream&) = delete;
  TokenStream& operator=(const TokenStream&) = delete;
  ~TokenStream() = default;

  /// Overwrites the batch with this process's share of the next one.
  template <class B>
  void next(const Batch<B, T>& batch) {
    const Index first = step_++ * plan_.batch + plan_.share_begin;
    const Index rows = plan_.share_end - plan_.share_begin;
    for (Index done = 0, count = 0; done < rows; done += count) {
      const Index position = first + done;
      while (window_ < order_.window_of(position)) advance();
      const Index slot = position - order_.first_position(window_);
      count = std::min(rows - done, order_.first_position(window_ + 1) - position);
      const auto copy = [&](const auto& to, const auto& from) {
        to.slice(done, done + count).assign(from.slice(slot, slot + count).span());
      };
      copy(batch.input, front_.input);
      copy(batch.target, front_.target);
      copy(batch.weight, front_.weight);
    }
  }

 private:
  using Window = Batch<EigenCpu, T>;

  void advance() {
    filling_.get();
    std::swap(front_, back_);
    ++window_;
    fill_in_background();
  }

  void fill_in_background() {
    filling_ = std::async(std::launch::async, [this, window = window_ + 1] {
      set_cpu_threads(1);
      fill(window);
    });
  }

  void fill(Index window) {
    const Index first = order_.first_position(window);
    std::vector<Index> rows;
    std::vector<Index> slots;
    for (const auto [token, position] : order_.visits(window)) {
      if (!plan_.wants(position)) continue;
      rows.push_back(split_.training_row(token));
      slots.push_back(position - first);
    }
    CacheReader(cache_).for_each_piece(rows, 32, [&](const Tokens& tokens, std::size_t done) {
      for_each_row<EigenCpu>(
          tokens.rows, tokens.width,
          PrepareTokens<T>{tokens.width, tokens.x.data(), tokens.y.data(), slots.data() + done,
                           scaling_.input.data(), 1 / scaling_.output, scaling_.weight,
                           back_.input.mutable_data(), back_.target.mutable_data(),
                           back_.weight.mutable_data()});
    });
  }

  const Cache& cache_;
  const Scaling& scaling_;
  StreamPlan plan_;
  Split split_;
  TokenOrder order_;
  Index step_;
  Index window_;  // the one in front
  Window front_;
  Window back_;
  std::future<void> filling_;  // last, so that the thread ends before the rest goes
};

}  // namespace hyperexpert::detail
