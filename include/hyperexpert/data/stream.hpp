#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <future>
#include <optional>
#include <utility>
#include <vector>

#include "hyperexpert/data/chunking.hpp"
#include "hyperexpert/data/order.hpp"
#include "hyperexpert/data/scaling.hpp"
#include "hyperexpert/mpi/communicator.hpp"

namespace hyperexpert {

/// Tokens that are ready to train on. A short chunk is filled up with rows of weight 0.
template <class B, class T>
struct Batch {
  Tensor<B, T> x{};           // [rows, d]
  Tensor<B, T> y{};           // [rows, d]
  Tensor<B, float> weight{};  // [rows]: about 1 / ‖y‖², scaled so that the identity's loss is 1
  Tensor<B, T> summary{};     // [chunks, d], or no columns where a chunk is one token

  static Batch uninitialized(Index chunks, Index width, Index length = 1) {
    const Index rows = chunks * length;
    detail::require_memory<B>("a `batch` of this size",
                              2.0 * sizeof(T) * static_cast<double>(rows * width));
    return {Tensor<B, T>::uninitialized({rows, width}), Tensor<B, T>::uninitialized({rows, width}),
            Tensor<B, float>::uninitialized({rows}),
            Tensor<B, T>::uninitialized({chunks, length > 1 ? width : 0})};
  }
};

struct StreamOptions {
  Index batch = 512;  // tokens, over all ranks; rounded down to whole chunks
  std::uint64_t seed = 0;
  Index buffer_mib = 128;            // the mixing buffer
  Index chunk = 1;                   // tokens that stay together
  Index first_step = 0;              // to resume: the batches before it are left out
  Index steps = INT64_MAX;           // nothing after it is read
  std::optional<Scaling> scaling{};  // none: the cache's own units
};

namespace detail {

inline void require_counts(const char* who,
                           std::initializer_list<std::pair<const char*, Index>> counts) {
  for (const auto& [name, count] : counts) {
    require(0 < count && count <= INT32_MAX, who, ": `", name, "` must be from 1 to ", INT32_MAX,
            ", but is ", count);
  }
}

inline StreamOptions checked(const char* who, const StreamOptions& options) {
  require_counts(
      who,
      {{"batch", options.batch}, {"chunk", options.chunk}, {"buffer_mib", options.buffer_mib}});
  require(options.chunk <= options.batch, who, ": `batch` ", options.batch,
          " cannot hold a whole `chunk` of ", options.chunk);
  require(options.first_step >= 0, who, ": `first_step` is negative: ", options.first_step);
  return options;
}

/// Scales each token into its slot of a window.
template <class T>
struct PrepareTokens {
  Index width;
  const float* x;
  const float* y;
  const Index* slots;
  const float* input_scale;
  float residual;  // 1 where the target is y − x, and otherwise 0
  float output_scale;
  TokenWeight weigh;
  T* input;
  T* target;
  float* weight;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index from = row * width;
    const Index to = slots[row] * width;
    const float x_energy = team.sum(width, [&](Index i) { return x[from + i] * x[from + i]; });
    const float y_energy = team.sum(width, [&](Index i) { return y[from + i] * y[from + i]; });
    team.once([&] { weight[slots[row]] = weigh(x_energy, y_energy); });
    team.for_each(width, [&](Index i) {
      input[to + i] = static_cast<T>(x[from + i] * input_scale[i]);
      target[to + i] = static_cast<T>((y[from + i] - residual * x[from + i]) * output_scale);
    });
  }
};

}  // namespace detail

/// A cache's training rows, mixed, epoch after epoch. While one window of half the mixing buffer is
/// in use, threads fill the next ones: on the back end, in the final order and type, so that a
/// batch is a plain copy.
template <class B, class T>
class BatchStream {
 public:
  /// The cache must outlive it. Each of `ranks` gets its share of every batch.
  HX_COLD explicit BatchStream(const Cache& cache, const StreamOptions& options = {},
                               const Communicator& ranks = {})
      : cache_(cache),
        options_(detail::checked("BatchStream", options)),
        scaling_(options.scaling ? *options.scaling : Scaling(cache, false)),
        input_scale_({std::ssize(scaling_.input)}, scaling_.input),
        chunks_(options.batch / options.chunk),
        share_(ranks.share(chunks_)),
        chunking_(cache, options.chunk),
        order_(chunking_.training_count(), window_limit(options, cache.width()), options.seed),
        step_(options.first_step),
        window_(order_.window_of(step_ * chunks_) - 1),
        batch_(Batch<B, T>::uninitialized(share_.count, cache.width(), options.chunk)) {
    require(std::ssize(scaling_.input) == cache.width(), "BatchStream: `scaling` is for width ",
            scaling_.input.size(), ", but the cache's is ", cache.width());
    for (Index i = 0; i <= readers; ++i) {
      windows_.push_back(
          {Batch<B, T>::uninitialized(order_.window_size(), cache.width(), options.chunk)});
    }
    for (Index i = 1; i <= readers; ++i) fill_in_background(window_ + i);
  }
  BatchStream(const BatchStream&) = delete;
  BatchStream& operator=(const BatchStream&) = delete;
  ~BatchStream() = default;

  /// Bytes on the back end, for a cache with so many training rows.
  struct Memory {
    double tokens;   // of the windows and the batch
    double staging;  // which the back end keeps afterwards
  };

  static Memory memory_for(const StreamOptions& options, Index rows, Index width) {
    const auto real = [](Index count) { return static_cast<double>(count); };
    const Index window = std::min(window_limit(options, width) * options.chunk, rows);
    Memory memory{real(((readers + 1) * window + options.batch) * 2 * width) * sizeof(T), 0};
    if constexpr (!B::is_host) {
      const double busy = std::min(
          real(readers), std::ceil(real(options.steps) * real(options.batch) / real(window)));
      const Index upload = std::min(Index{piece}, window) * width * Index{sizeof(float)};
      memory.tokens += busy * real(2 * upload);
      memory.staging = busy * real(B::staging_memory(upload));
    }
    return memory;
  }

  const Share& share() const { return share_; }

  /// The same tensors each time, overwritten.
  const Batch<B, T>& next() {
    require(step_ < options_.steps, "BatchStream: its `steps`, ", options_.steps, ", are used up");
    const Index first = step_++ * chunks_ + share_.first;
    for (Index done = 0, count = 0; done < share_.count; done += count) {
      const Index position = first + done;
      while (window_ < order_.window_of(position)) advance();
      const Index slot = position - order_.first_position(window_);
      count = std::min(share_.count - done, order_.first_position(window_ + 1) - position);
      const auto copy = [&](const auto& to, const auto& from, Index each) {
        to.slice(done * each, (done + count) * each)
            .assign(from.slice(slot * each, (slot + count) * each));
      };
      const Batch<B, T>& front = place_of(window_).tokens;
      copy(batch_.x, front.x, options_.chunk);
      copy(batch_.y, front.y, options_.chunk);
      copy(batch_.weight, front.weight, options_.chunk);
      if (options_.chunk > 1) copy(batch_.summary, front.summary, 1);
    }
    return batch_;
  }

 private:
  /// One thread keeps up with a CPU, but a GPU needs several.
  static constexpr Index readers = B::is_host ? 1 : 8;
  /// Rows read at once: on a CPU they stay in cache until they are scaled.
  static constexpr std::size_t piece = B::is_host ? 32 : 256;

  struct Window {
    Batch<B, T> tokens;
    std::shared_future<void> filled{};  // keeps its error; last, so that the thread ends first
  };

  /// In chunks. As if T were float, so that the order does not depend on it.
  static Index window_limit(const StreamOptions& options, Index width) {
    return std::max<Index>((options.buffer_mib << 16) / (width * options.chunk), 1);
  }

  Window& place_of(Index window) {
    return windows_[static_cast<std::size_t>(window) % windows_.size()];
  }

  void advance() {
    place_of(window_ + 1).filled.get();
    fill_in_background(++window_ + readers);
  }

  void fill_in_background(Index window) {
    if (order_.first_position(window) / chunks_ >= options_.steps) return;
    Window& place = place_of(window);
    const auto work = [this, window, &place] { fill(window, place.tokens); };
    if constexpr (B::is_host) {
      place.filled = std::async(std::launch::async, work).share();
    } else {
      // The copies out of this place are queued already, and the steps need not be waited for.
      place.filled = std::async(std::launch::async, B::beside_later_work(work)).share();
    }
  }

  bool wants(Index position) const {
    const Index step = position / chunks_;
    const Index place = position % chunks_ - share_.first;
    return options_.first_step <= step && step < options_.steps && 0 <= place &&
           place < share_.count;
  }

  void fill(Index window, Batch<B, T>& into) const {
    set_cpu_threads(1);
    const Index first = order_.first_position(window);
    const Index width = cache_.width();
    std::vector<Index> rows;
    std::vector<Index> slots;
    std::vector<T> summaries(static_cast<std::size_t>(into.summary.size()));
    CacheReader reader(cache_);
    for (const auto [number, position] : order_.visits(window)) {
      if (!wants(position)) continue;
      const detail::Chunk chunk = chunking_.training_chunk(number);
      for (Index row = chunk.first; row < chunk.end; ++row) {
        rows.push_back(row);
        slots.push_back((position - first) * options_.chunk + row - chunk.first);
      }
      if (options_.chunk == 1) continue;
      const std::vector<float> summary = read_summary(reader, chunk);
      T* out = summaries.data() + (position - first) * width;
      for (std::size_t i = 0; i < summary.size(); ++i)
        out[i] = static_cast<T>(summary[i] * scaling_.input[i]);
    }
    if (options_.chunk > 1) {
      into.summary.assign(summaries);
      // What a short chunk leaves stays zero.
      B::zero(into.x.mutable_data(), into.x.bytes());
      B::zero(into.y.mutable_data(), into.y.bytes());
      B::zero(into.weight.mutable_data(), into.weight.bytes());
    }
    const Tensor<B, Index> places({std::ssize(slots)}, slots);
    reader.for_each_piece_on<B>(rows, piece, [&](const detail::Pairs<B>& pairs, std::size_t done) {
      for_each_row<B>(
          pairs.x.shape().rows(), width,
          detail::PrepareTokens<T>{width, pairs.x.data(), pairs.y.data(), places.data() + done,
                                   input_scale_.data(), scaling_.rescales ? 1.0F : 0.0F,
                                   1 / scaling_.output, scaling_.weight, into.x.mutable_data(),
                                   into.y.mutable_data(), into.weight.mutable_data()});
    });
  }

  const Cache& cache_;
  StreamOptions options_;
  Scaling scaling_;
  Tensor<B, float> input_scale_;
  Index chunks_;  // in a batch
  Share share_;
  detail::Chunking chunking_;
  detail::TokenOrder order_;
  Index step_;
  Index window_;  // the one in front
  Batch<B, T> batch_;
  std::vector<Window> windows_;  // a ring; last, so that its threads end first
};

}  // namespace hyperexpert
