#pragma once

#include <algorithm>
#include <cstdint>
#include <future>
#include <utility>
#include <vector>

#include "hyperexpert/distill/chunking.hpp"
#include "hyperexpert/distill/order.hpp"
#include "hyperexpert/distill/scaling.hpp"

namespace hyperexpert::detail {

/// Chunks that are ready to train on, each filled up to its length with rows of weight 0.
template <class B, class T>
struct Batch {
  Tensor<B, T> input;       // [rows, d]
  Tensor<B, T> target;      // [rows, d]
  Tensor<B, float> weight;  // [rows]
  Tensor<B, T> summary;     // [chunks, d], or no columns where a chunk is one token

  static Batch uninitialized(Index chunks, Index width, Index length = 1) {
    const Index rows = chunks * length;
    return {Tensor<B, T>::uninitialized({rows, width}), Tensor<B, T>::uninitialized({rows, width}),
            Tensor<B, float>::uninitialized({rows}),
            Tensor<B, T>::uninitialized({chunks, length > 1 ? width : 0})};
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
/// `share_begin` to before `share_end` of each batch. With a `chunk` above 1, these three
/// count chunks.
struct StreamPlan {
  std::uint64_t seed;
  Index buffer_bytes;
  Index batch;
  Index share_begin;
  Index share_end;
  Index first_step;
  Index steps;
  Index chunk = 1;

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
        chunking_(cache, plan.chunk),
        // As if T were float, so that the order does not depend on it.
        order_(chunking_.training_count(),
               std::max<Index>(plan.buffer_bytes / (16 * cache.width() * plan.chunk), 1),
               plan.seed),
        step_(plan.first_step),
        window_(order_.window_of(step_ * plan.batch) - 1),
        front_(Window::uninitialized(order_.window_size(), cache.width(), plan.chunk)),
        back_(Window::uninitialized(order_.window_size(), cache.width(), plan.chunk)) {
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
      const auto copy = [&](const auto& to, const auto& from, Index each) {
        to.slice(done * each, (done + count) * each)
            .assign(from.slice(slot * each, (slot + count) * each).span());
      };
      copy(batch.input, front_.input, plan_.chunk);
      copy(batch.target, front_.target, plan_.chunk);
      copy(batch.weight, front_.weight, plan_.chunk);
      if (plan_.chunk > 1) copy(batch.summary, front_.summary, 1);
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
    CacheReader reader(cache_);
    for (const auto [number, position] : order_.visits(window)) {
      if (!plan_.wants(position)) continue;
      const Chunk chunk = chunking_.training_chunk(number);
      for (Index row = chunk.first; row < chunk.end; ++row) {
        rows.push_back(row);
        slots.push_back((position - first) * plan_.chunk + row - chunk.first);
      }
      if (plan_.chunk > 1) frame(chunk, position - first, read_summary(reader, chunk));
    }
    reader.for_each_piece(rows, 32, [&](const Tokens& tokens, std::size_t done) {
      for_each_row<EigenCpu>(
          tokens.rows, tokens.width,
          PrepareTokens<T>{tokens.width, tokens.x.data(), tokens.y.data(), slots.data() + done,
                           scaling_.input.data(), 1 / scaling_.output, scaling_.weight,
                           back_.input.mutable_data(), back_.target.mutable_data(),
                           back_.weight.mutable_data()});
    });
  }

  /// Writes what a chunk has beside its tokens: the summary, and zeros after a short one.
  void frame(const Chunk& chunk, Index slot, const std::vector<float>& summary) {
    T* out = back_.summary.slice(slot, slot + 1).mutable_data();
    for (std::size_t i = 0; i < summary.size(); ++i)
      out[i] = static_cast<T>(summary[i] * scaling_.input[i]);
    const auto pad = [&](const auto& tensor) {
      auto rest =
          tensor.slice(slot * plan_.chunk + chunk.end - chunk.first, (slot + 1) * plan_.chunk);
      EigenCpu::zero(rest.mutable_data(), rest.bytes());
    };
    pad(back_.input);
    pad(back_.target);
    pad(back_.weight);
  }

  const Cache& cache_;
  const Scaling& scaling_;
  StreamPlan plan_;
  Chunking chunking_;
  TokenOrder order_;
  Index step_;
  Index window_;  // the one in front
  Window front_;
  Window back_;
  std::future<void> filling_;  // last, so that the thread ends before the rest goes
};

}  // namespace hyperexpert::detail
