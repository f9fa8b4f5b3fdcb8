#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "hyperexpert/core/random.hpp"

namespace hyperexpert {

/// Which rows of a cache are held out: a tenth, up to 8,192, as the ends of up to 32 equal parts.
/// Stretches keep a token's neighbours out of training, and several of them cover the whole text.
class Split {
 public:
  static constexpr Index least_rows = 10;

  explicit Split(Index rows) : rows_(rows) {
    require(rows >= least_rows, "a split needs at least ", least_rows, " rows, but has ", rows);
    const Index held = std::min<Index>(rows / 10, 8192);
    const Index parts = std::min<Index>(32, held);
    length_ = held / parts;
    for (Index i = 1; i <= parts; ++i) {
      ranges_.push_back({i * rows / parts - length_, i * rows / parts});
    }
  }

  /// [begin, end) of each held-out stretch.
  const std::vector<std::array<Index, 2>>& held_out_ranges() const { return ranges_; }

  Index held_out_count() const { return length_ * std::ssize(ranges_); }
  Index training_count() const { return rows_ - held_out_count(); }

  /// The cache's row for the training token with this number.
  Index training_row(Index token) const {
    for (const auto& [begin, end] : ranges_) {
      if (token < begin) break;
      token += length_;
    }
    return token;
  }

  /// The held-out rows or, of more than `most`, a sample. They ascend.
  std::vector<Index> held_out_rows(Index most = INT64_MAX) const {
    std::vector<Index> rows = sample(held_out_count(), most);
    for (Index& row : rows)
      row = ranges_[static_cast<std::size_t>(row / length_)][0] + row % length_;
    return rows;
  }

  /// The same for the training rows.
  std::vector<Index> training_rows(Index most) const {
    std::vector<Index> rows = sample(training_count(), most);
    for (Index& row : rows) row = training_row(row);
    return rows;
  }

 private:
  /// One at random from each of `most` equal parts: an even stride could fall in step with the
  /// sequences, and meet every first token or none.
  static std::vector<Index> sample(Index count, Index most) {
    const Index parts = std::min(count, most);
    Rng rng;
    std::vector<Index> picks;
    for (Index i = 0; i < parts; ++i) {
      const Index first = i * count / parts;
      picks.push_back(first + rng.below((i + 1) * count / parts - first));
    }
    return picks;
  }

  Index rows_;
  Index length_ = 0;
  std::vector<std::array<Index, 2>> ranges_;
};

}  // namespace hyperexpert
