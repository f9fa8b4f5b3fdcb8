#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "hyperexpert/core/config.hpp"

namespace hyperexpert {

/// Sizes and positions. At the flagship's width, 55,189 tokens already pass 2³¹ elements.
using Index = std::int64_t;

namespace detail {

/// std::bit_cast, which device code cannot call.
template <class To, class From>
HX_KERNEL To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// `condition ? yes : no` with no branch, which would keep a loop from being vectorised.
template <class T>
HX_KERNEL T select(bool condition, T yes, T no) {
#ifdef __CUDA_ARCH__
  return condition ? yes : no;
#else
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  const Bits mask = Bits{0} - static_cast<Bits>(condition);
  return bit_cast<T>((bit_cast<Bits>(yes) & mask) | (bit_cast<Bits>(no) & ~mask));
#endif
}

}  // namespace detail

/// The upper half of a float. It only stores: arithmetic converts it to float.
struct bfloat16 {  // NOLINT(readability-identifier-naming): spelled like float and double
  std::uint16_t bits;

  bfloat16() = default;

  /// Rounds to nearest, ties to even.
  template <class Number>
    requires std::is_arithmetic_v<Number>
  HX_KERNEL explicit bfloat16(Number value) : bits(round(static_cast<float>(value))) {}

  HX_KERNEL operator float() const { return detail::bit_cast<float>(std::uint32_t{bits} << 16); }

 private:
  HX_KERNEL static std::uint16_t round(float value) {
    const auto wide = detail::bit_cast<std::uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    const std::uint32_t rounded = wide + 0x7fffU + ((wide >> 16) & 1U);
    return static_cast<std::uint16_t>(detail::select(is_nan, wide | 0x400000U, rounded) >> 16);
  }
};

/// The types that layers compute in.
template <class T>
concept Real = std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, bfloat16>;

/// The types that a tensor holds.
template <class T>
concept Element = Real<T> || std::same_as<T, std::int32_t> || std::same_as<T, std::int64_t>;

/// The type of sums, losses and optimizer state: float for bfloat16, otherwise T itself.
template <class T>
using Wide = std::conditional_t<std::same_as<T, bfloat16>, float, T>;

template <class T>
HX_KERNEL Wide<T> widen(T value) {
  return static_cast<Wide<T>>(value);
}

/// An Element type as a run-time value.
enum class DType : std::uint8_t { fp32, fp64, bf16, int32, int64 };

template <Element T>
inline constexpr DType dtype_of = std::same_as<T, float>          ? DType::fp32
                                  : std::same_as<T, double>       ? DType::fp64
                                  : std::same_as<T, bfloat16>     ? DType::bf16
                                  : std::same_as<T, std::int32_t> ? DType::int32
                                                                  : DType::int64;

}  // namespace hyperexpert
