#pragma once

#include <cmath>
#include <cstdint>
#include <iterator>
#include <utility>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert {
namespace detail {

inline constexpr std::uint64_t golden_gamma = 0x9e3779b97f4a7c15ULL;

/// Number `counter` of the SplitMix64 sequence that starts at `key` (Steele, Lea and Flood).
HX_KERNEL std::uint64_t random_bits(std::uint64_t key, std::uint64_t counter) {
  std::uint64_t bits = key + (counter + 1) * golden_gamma;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

/// The same in 32 bits, which vector units multiply quickly (the MurmurHash3 finaliser's rounds).
HX_KERNEL std::uint32_t random_word(std::uint64_t key, Index counter) {
  std::uint32_t bits = static_cast<std::uint32_t>(counter) + static_cast<std::uint32_t>(key);
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bU + static_cast<std::uint32_t>(key >> 32);
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  return bits ^ (bits >> 16);
}

/// In [0, 1).
HX_KERNEL double unit_interval(std::uint64_t bits) {
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

/// Two independent N(0, 1) values, by Box and Muller's transform.
struct NormalPair {
  double first;
  double second;

  HX_KERNEL NormalPair(std::uint64_t radius_bits, std::uint64_t angle_bits) {
    const double radius = ::sqrt(-2 * ::log(1 - unit_interval(radius_bits)));
    const double angle = 6.283185307179586 * unit_interval(angle_bits);
    first = radius * ::cos(angle);
    second = radius * ::sin(angle);
  }
};

/// One call's dropout mask over a matrix: a function of the position alone, so it is never stored,
/// and is the same on every back end. The default keeps everything.
struct DropoutMask {
  std::uint64_t key = 0;
  std::int32_t threshold = 0;  // rate · 2³⁰
  double scale = 1;            // 1 / (1 − rate)

  HX_KERNEL bool drops() const { return threshold > 0; }

  /// 0 where the element is dropped, and `scale` where it is kept.
  template <class A>
  HX_KERNEL A factor(Index row, Index column) const {
    const std::uint32_t word =
        random_word(random_bits(key, static_cast<std::uint64_t>(row)), column);
    return select(static_cast<std::int32_t>(word >> 2) < threshold, A{0}, static_cast<A>(scale));
  }
};

}  // namespace detail

/// A seeded generator. Unlike <random>'s distributions, it draws the same on every platform.
class Rng {
 public:
  explicit Rng(std::uint64_t seed = 0) : state_(detail::random_bits(seed, 0)) {}

  /// 64 random bits.
  std::uint64_t next() {
    return detail::random_bits(std::exchange(state_, state_ + detail::golden_gamma), 0);
  }

  /// In [0, 1).
  double uniform() { return detail::unit_interval(next()); }

  /// From N(0, 1).
  double normal() {
    const std::uint64_t radius_bits = next();
    return detail::NormalPair(radius_bits, next()).first;
  }

  /// In [0, count).
  Index below(Index count) {
    require(count > 0, "Rng::below: the count must be at least 1, but is ", count);
    return static_cast<Index>(next() % static_cast<std::uint64_t>(count));
  }

  template <class Range>
  void shuffle(Range& range) {
    const auto first = std::begin(range);
    for (Index left = std::ssize(range); left > 1; --left) {
      std::iter_swap(first + (left - 1), first + below(left));
    }
  }

  /// All that a checkpoint needs.
  std::uint64_t state() const { return state_; }
  void set_state(std::uint64_t state) { state_ = state; }

 private:
  std::uint64_t state_;
};

}  // namespace hyperexpert
