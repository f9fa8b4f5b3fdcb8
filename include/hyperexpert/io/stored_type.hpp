#pragma once

// The element types of files, and their conversion to ours.

#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <utility>

#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert::detail {

/// The first five are DType's, in its order.
enum class Stored : std::uint8_t {
  f32,
  f64,
  bf16,
  i32,
  i64,
  f16,
  i8,
  i16,
  u8,
  u16,
  u32,
  u64,
  other
};

struct StoredType {
  Stored kind = Stored::other;
  std::string_view safetensors{};
  std::string_view npy{};  // without the byte order
  Index bytes = 0;

  bool is_float() const { return kind <= Stored::bf16 || kind == Stored::f16; }
  bool is_integer() const { return !is_float() && kind != Stored::other; }
};

inline constexpr std::array<StoredType, 12> stored_types{{{Stored::f32, "F32", "f4", 4},
                                                          {Stored::f64, "F64", "f8", 8},
                                                          {Stored::bf16, "BF16", "V2", 2},
                                                          {Stored::i32, "I32", "i4", 4},
                                                          {Stored::i64, "I64", "i8", 8},
                                                          {Stored::f16, "F16", "f2", 2},
                                                          {Stored::i8, "I8", "i1", 1},
                                                          {Stored::i16, "I16", "i2", 2},
                                                          {Stored::u8, "U8", "u1", 1},
                                                          {Stored::u16, "U16", "u2", 2},
                                                          {Stored::u32, "U32", "u4", 4},
                                                          {Stored::u64, "U64", "u8", 8}}};

inline const StoredType& stored_type(DType dtype) {
  return stored_types[static_cast<std::size_t>(dtype)];
}

/// The type of this name in one format, or one of kind `other`.
inline StoredType find_stored_type(std::string_view StoredType::* format, std::string_view name) {
  for (const StoredType& type : stored_types) {
    if (type.*format == name) return type;
  }
  return {};
}

/// IEEE 754 binary16.
struct Half {
  std::uint16_t bits;

  /// Ties go to the even one.
  static Half nearest(double value) {
    const double magnitude = std::abs(value);
    const unsigned sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isnan(value)) return {0x7e00};
    if (magnitude >= 65520) return {static_cast<std::uint16_t>(sign | 0x7c00)};
    // Doubles near 2²⁸ are 2⁻²⁴ apart, as subnormal halves are, so that sum rounds for us.
    if (magnitude < 0x1p-14)
      return {static_cast<std::uint16_t>(sign | bit_cast<std::uint64_t>(magnitude + 0x1p28))};
    const auto wide = bit_cast<std::uint64_t>(magnitude);  // with 42 more bits of fraction
    const std::uint64_t rounded = (wide + (std::uint64_t{1} << 41) - 1 + (wide >> 42 & 1)) >> 42;
    return {static_cast<std::uint16_t>(sign | (rounded - (std::uint64_t{1023 - 15} << 10)))};
  }

  HX_INLINE operator float() const {
    constexpr std::uint32_t rebias = (127 - 15) << 23;
    const std::int32_t magnitude = bits & 0x7fff;
    const std::uint32_t normal = (static_cast<std::uint32_t>(magnitude) << 13) +
                                 select(magnitude >= 0x7c00, 2 * rebias, rebias);
    const auto subnormal = bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return bit_cast<float>(select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000U) << 16);
  }
};

/// Returns the position of the first value that To cannot hold, or `count`.
template <class To, class From>
Index convert_values(To* __restrict to, const From* __restrict from, Index count) {
  if constexpr (std::integral<From>) {
    for (Index i = 0; i < count; ++i) {
      if (!std::in_range<To>(from[i])) return i;
      to[i] = static_cast<To>(from[i]);  // NOLINT(bugprone-signed-char-misuse): int8 is a number
    }
  } else if constexpr (std::same_as<From, double>) {
    for (Index i = 0; i < count; ++i) {
      to[i] = static_cast<To>(from[i]);
      if (std::isinf(widen(to[i])) && !std::isinf(from[i])) return i;
    }
  } else {
    constexpr Index lanes = 16;  // at -O2, g++ vectorises only loops of a known length
    Index i = 0;
    for (; i + lanes <= count; i += lanes) {
      float wide[lanes];
      for (Index j = 0; j < lanes; ++j) wide[j] = from[i + j];
      for (Index j = 0; j < lanes; ++j) to[i + j] = static_cast<To>(wide[j]);
    }
    for (; i < count; ++i) to[i] = static_cast<To>(static_cast<float>(from[i]));
  }
  return count;
}

template <class From>
Index convert_values(DType dtype, void* to, const void* from, Index count) {
  const auto* values = static_cast<const From*>(from);
  if constexpr (std::integral<From>) {
    if (dtype == DType::int32) return convert_values(static_cast<std::int32_t*>(to), values, count);
    return convert_values(static_cast<std::int64_t*>(to), values, count);
  } else {
    if (dtype == DType::fp32) return convert_values(static_cast<float*>(to), values, count);
    if (dtype == DType::fp64) return convert_values(static_cast<double*>(to), values, count);
    return convert_values(static_cast<bfloat16*>(to), values, count);
  }
}

/// Floats convert to floats, and integers to integers.
inline Index convert_stored(DType dtype, void* to, Stored kind, const void* from, Index count) {
  using Convert = Index (*)(DType, void*, const void*, Index);
  constexpr std::array<Convert, stored_types.size()> by_kind{
      convert_values<float>,         convert_values<double>,        convert_values<bfloat16>,
      convert_values<std::int32_t>,  convert_values<std::int64_t>,  convert_values<Half>,
      convert_values<std::int8_t>,   convert_values<std::int16_t>,  convert_values<std::uint8_t>,
      convert_values<std::uint16_t>, convert_values<std::uint32_t>, convert_values<std::uint64_t>};
  return by_kind[static_cast<std::size_t>(kind)](dtype, to, from, count);
}

}  // namespace hyperexpert::detail
