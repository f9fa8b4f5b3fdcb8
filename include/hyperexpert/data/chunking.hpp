#pragma once

// A cache's rows in chunks, cut as a chunked expert cuts a sequence. With chunks of one token, it
// reads nothing, and a chunk is a row.

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "hyperexpert/data/cache.hpp"
#include "hyperexpert/data/split.hpp"
#include "hyperexpert/ops/chunks.hpp"

namespace hyperexpert::detail {

class Chunking {
 public:
  Chunking(const Cache& cache, Index length) : length_(length) {
    starts_ = length > 1 ? cache.sequence_starts() : std::vector<Index>{0};
    starts_.push_back(cache.rows());
    // A held-out stretch cuts a sequence in two, so that not even a summary trains on it.
    const Split split(cache.rows());
    Index row = 0;
    for (const auto& [held_begin, held_end] : split.held_out_ranges()) {
      while (row < held_begin) {
        const Index end = std::min(held_begin, *next_start(row));
        stretches_.push_back({row, end, count_});
        count_ += ceil_div(end - row, length);
        row = end;
      }
      row = held_end;
    }
  }

  Index training_count() const { return count_; }

  Chunk training_chunk(Index number) const {
    const Stretch& stretch = std::partition_point(
        stretches_.begin(), stretches_.end(),
        [&](const Stretch& other) { return other.first_number <= number; })[-1];
    return nth(number - stretch.first_number, stretch.begin, stretch.end);
  }

  /// The chunk that a row is in when its whole sequence is decoded.
  Chunk chunk_of(Index row) const {
    const auto next = next_start(row);
    return nth((row - next[-1]) / length_, next[-1], *next);
  }

 private:
  /// Training rows of one sequence, with no gap.
  struct Stretch {
    Index begin;
    Index end;
    Index first_number;
  };

  std::vector<Index>::const_iterator next_start(Index row) const {
    return std::upper_bound(starts_.begin(), starts_.end(), row);
  }

  Chunk nth(Index n, Index begin, Index end) const {
    const Index first = begin + n * length_;
    return {first, std::min(first + length_, end), n == 0 ? first : first - length_ + 1};
  }

  Index length_;
  std::vector<Index> starts_;  // of the sequences, and then the number of rows
  std::vector<Stretch> stretches_;
  Index count_ = 0;
};

/// The chunk's summary of x, [d].
inline std::vector<float> read_summary(CacheReader& reader, const Chunk& chunk) {
  std::vector<Index> rows(static_cast<std::size_t>(chunk.summary_size()));
  std::iota(rows.begin(), rows.end(), chunk.summary_first);
  const Tokens& tokens = reader.read(rows);
  std::vector<float> mean(static_cast<std::size_t>(tokens.width));
  const Chunk read{.first = tokens.rows - 1};
  for_each_cell<EigenCpu>(
      1, tokens.width,
      Summarize<float>{{tokens.x.data(), nullptr, tokens.width}, &read, mean.data()});
  return mean;
}

}  // namespace hyperexpert::detail
