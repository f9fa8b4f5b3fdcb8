#pragma once

// How a kernel reads weights, which may be stored in the layer's scalar type or in 8 bits.

#include <cstdint>

#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert::detail {

/// This many values in a row of memory share a scale. A group may span two rows of its matrix.
inline constexpr Index int8_group = 32;

/// Adding this to a small float leaves the nearest integer in its low bits.
inline constexpr float integer_shift = 0x1.8p23F;

/// Into an array whose element i is values[i] · scales[i / int8_group].
struct Int8Pointer {
  const std::int8_t* values = nullptr;
  const bfloat16* scales = nullptr;
  Index first = 0;

  HX_KERNEL explicit operator bool() const { return values != nullptr; }
  HX_KERNEL Int8Pointer operator+(Index count) const { return {values, scales, first + count}; }
  HX_KERNEL float operator[](Index i) const { return static_cast<float>(bytes()[i]) * *scale(i); }

  HX_KERNEL const std::int8_t* bytes() const { return values + first; }
  HX_KERNEL const bfloat16* scale(Index i) const { return scales + (first + i) / int8_group; }

  /// How many elements come before the next start of a group.
  HX_KERNEL Index lead() const { return -first & (int8_group - 1); }
};

/// Into weights of either kind.
template <class T>
struct WeightPointer {
  const T* data = nullptr;
  Int8Pointer int8{};

  WeightPointer() = default;
  HX_KERNEL WeightPointer(const T* plain, Int8Pointer rounded = {}) : data(plain), int8(rounded) {}

  HX_KERNEL WeightPointer operator+(Index count) const {
    return int8 ? WeightPointer(nullptr, int8 + count) : WeightPointer(data + count);
  }
  HX_KERNEL Wide<T> operator[](Index i) const { return int8 ? int8[i] : widen(data[i]); }

  /// For prefetching: where the values lie, and the size of each.
  const void* address() const { return int8 ? static_cast<const void*>(int8.bytes()) : data; }
  Index element_bytes() const { return int8 ? 1 : Index{sizeof(T)}; }
};

}  // namespace hyperexpert::detail
