#pragma once

// The order in which training meets its tokens. It has no state, so a resumed run needs only its
// step, and it takes no memory that grows with the cache.
//
// An epoch permutes short runs of neighbouring tokens, which are quick to read, and cuts that
// sequence into windows, which fit the mixing buffer. Each window is then shuffled token by token.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "hyperexpert/core/math.hpp"
#include "hyperexpert/core/random.hpp"

namespace hyperexpert::detail {

/// Entry i of a random permutation of 0 … count − 1: a Feistel network over the next power of four,
/// applied until the result is in range.
inline Index permuted(Index i, Index count, std::uint64_t key) {
  const auto size = static_cast<std::uint64_t>(count);
  const auto half = (std::bit_width(size) + 1) / 2;
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  auto value = static_cast<std::uint64_t>(i);
  do {
    std::uint64_t left = value >> half;
    std::uint64_t right = value & mask;
    for (std::uint64_t round = 0; round < 6; ++round) {
      left = std::exchange(right, left ^ (random_bits(random_bits(key, round), right) & mask));
    }
    value = left << half | right;
  } while (value >= size);
  return static_cast<Index>(value);
}

class TokenOrder {
 public:
  /// A token, and its place in the endless sequence of epochs.
  struct Visit {
    Index token;
    Index position;
  };

  TokenOrder(Index tokens, Index window_limit, std::uint64_t seed)
      : tokens_(tokens),
        run_(std::clamp<Index>(window_limit / 1024, 1, 16)),
        window_(round_up(ceil_div(tokens, ceil_div(tokens, window_limit / run_ * run_)), run_)),
        windows_(ceil_div(tokens, window_)),
        key_(random_bits(seed, 1)) {}

  /// The most tokens in a window.
  Index window_size() const { return window_; }

  /// Windows count on over the epochs.
  Index window_of(Index position) const {
    return position / tokens_ * windows_ + position % tokens_ / window_;
  }

  Index first_position(Index window) const {
    return window / windows_ * tokens_ + window % windows_ * window_;
  }

  /// By ascending token.
  std::vector<Visit> visits(Index window) const {
    const Index first = first_position(window);
    const Index count = first_position(window + 1) - first;
    const std::uint64_t epoch_key =
        random_bits(key_, static_cast<std::uint64_t>(window / windows_));
    const Index whole_runs = tokens_ / run_;  // a shorter one stays last

    std::vector<Index> runs(static_cast<std::size_t>(ceil_div(count, run_)));
    std::iota(runs.begin(), runs.end(), first % tokens_ / run_);
    for (Index& run : runs) run = run < whole_runs ? permuted(run, whole_runs, epoch_key) : run;
    std::sort(runs.begin(), runs.end());

    std::vector<Index> positions(static_cast<std::size_t>(count));
    std::iota(positions.begin(), positions.end(), first);
    Rng(epoch_key + static_cast<std::uint64_t>(window)).shuffle(positions);

    std::vector<Visit> visits;
    visits.reserve(positions.size());
    for (const Index run : runs) {
      for (Index token = run * run_; token < std::min((run + 1) * run_, tokens_); ++token) {
        visits.push_back({token, positions[visits.size()]});
      }
    }
    return visits;
  }

 private:
  Index tokens_;
  Index run_;
  Index window_;
  Index windows_;  // in an epoch
  std::uint64_t key_;
};

}  // namespace hyperexpert::detail
