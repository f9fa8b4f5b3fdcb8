#pragma once

// Copies a matrix as 32-bit words, transposed or not. A word is one float, one widened bfloat16, or
// a pair of bfloat16 that are neighbours along k. Floats that go into pairs are rounded on the way.

#include <cstdint>

#include "hyperexpert/backend/cpu/vectors.hpp"
#include "hyperexpert/core/math.hpp"

#if defined(HX_X86) || defined(HX_NEON)

namespace hyperexpert::detail::cpu {

// A float is rounded by adding half of a bfloat16's last place, which is its sign and exponent over
// 256. Its upper half is then the result. Unlike adding to its bits, that leaves a NaN a NaN.
inline constexpr std::uint32_t sign_and_exponent = 0xff800000;
inline constexpr float half_place = 1.0F / 256;

#ifdef HX_X86

#define HX_PACK HX_AVX2
using Packer = Avx2;

HX_AVX2 inline void load_pairs(Avx2::Vector& v, const bfloat16* from) {
  v.value = _mm256_castsi256_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

/// Makes pairs of two vectors of widened bfloat16.
HX_AVX2 inline void pair_with(Avx2::Vector& v, const Avx2::Vector& second) {
  const __m256i low = _mm256_srli_epi32(_mm256_castps_si256(v.value), 16);
  v.value = _mm256_or_ps(_mm256_castsi256_ps(low), second.value);
}

HX_AVX2 inline void load_rounded(Avx2::Vector& v, const float* from) {
  const auto bits = [](std::uint32_t mask) { return bit_cast<float>(mask); };
  const __m256 x = _mm256_loadu_ps(from);
  const __m256 power = _mm256_and_ps(x, _mm256_set1_ps(bits(sign_and_exponent)));
  v.value = _mm256_and_ps(_mm256_fmadd_ps(power, _mm256_set1_ps(half_place), x),
                          _mm256_set1_ps(bits(0xffff0000)));
}

HX_AVX2 inline void load_pairs(Avx2::Vector& v, const float* from) {
  Avx2::Vector second;
  load_rounded(v, from);
  load_rounded(second, from + Avx2::lanes);
  const __m256i mixed =
      _mm256_packus_epi32(_mm256_srli_epi32(_mm256_castps_si256(v.value), 16),
                          _mm256_srli_epi32(_mm256_castps_si256(second.value), 16));
  v.value = _mm256_castsi256_ps(_mm256_permute4x64_epi64(mixed, 0xd8));
}

/// Transposes 8 × 8 words: single words, then pairs of them, then halves of vectors.
HX_AVX2 inline void transpose(Avx2::Vector (&v)[8]) {
  __m256 twos[8];
  __m256 fours[8];
  HX_UNROLL
  for (int i = 0; i < 8; i += 2) {
    twos[i] = _mm256_unpacklo_ps(v[i].value, v[i + 1].value);
    twos[i + 1] = _mm256_unpackhi_ps(v[i].value, v[i + 1].value);
  }
  HX_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const int source = i / 4 * 4 + i % 4 / 2;
    fours[i] = _mm256_shuffle_ps(twos[source], twos[source + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(twos[source], twos[source + 2], 0xee);
  }
  HX_UNROLL
  for (int i = 0; i < 4; ++i) {
    v[i].value = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    v[i + 4].value = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}

#else

#define HX_PACK
using Packer = Neon;

inline void load_pairs(Neon::Vector& v, const bfloat16* from) {
  v.value = vreinterpretq_f32_u16(vld1q_u16(reinterpret_cast<const std::uint16_t*>(from)));
}

inline void pair_with(Neon::Vector& v, const Neon::Vector& second) {
  v.value = vreinterpretq_f32_u16(
      vtrn2q_u16(vreinterpretq_u16_f32(v.value), vreinterpretq_u16_f32(second.value)));
}

inline void load_rounded(Neon::Vector& v, const float* from) {
  const float32x4_t x = vld1q_f32(from);
  const uint32x4_t power = vandq_u32(vreinterpretq_u32_f32(x), vdupq_n_u32(sign_and_exponent));
  v.value = vfmaq_n_f32(x, vreinterpretq_f32_u32(power), half_place);
}

inline void load_pairs(Neon::Vector& v, const float* from) {
  Neon::Vector second;
  load_rounded(v, from);
  load_rounded(second, from + Neon::lanes);
  v.value = vreinterpretq_f32_u16(
      vuzp2q_u16(vreinterpretq_u16_f32(v.value), vreinterpretq_u16_f32(second.value)));
}

/// Transposes 4 × 4 words, by interleaving the rows two apart, twice.
inline void transpose(Neon::Vector (&v)[4]) {
  const float32x4x2_t even = vzipq_f32(v[0].value, v[2].value);
  const float32x4x2_t odd = vzipq_f32(v[1].value, v[3].value);
  v[0].value = vzip1q_f32(even.val[0], odd.val[0]);
  v[1].value = vzip2q_f32(even.val[0], odd.val[0]);
  v[2].value = vzip1q_f32(even.val[1], odd.val[1]);
  v[3].value = vzip2q_f32(even.val[1], odd.val[1]);
}

#endif

HX_PACK inline void load_rounded(Packer::Vector& v, const bfloat16* from) { Packer::load(v, from); }

inline std::uint32_t rounded_bits(bfloat16 x) { return x.bits; }

inline std::uint32_t rounded_bits(float x) {
  const auto power = bit_cast<float>(bit_cast<std::uint32_t>(x) & sign_and_exponent);
  return bit_cast<std::uint32_t>(x + power * half_place) >> 16;
}

/// A stored matrix [rows, columns], read as words. A pair takes two rows or two columns, whichever
/// run along k; an odd last element is paired with zero.
template <class T, int RowStep, int ColumnStep>
struct Words {
  const T* data;
  Index stride;
  Index rows;
  Index columns;

  const T* at(Index row, Index column) const {
    return data + row * RowStep * stride + column * ColumnStep;
  }

  float word(Index row, Index column) const {
    const T* first = at(row, column);
    if constexpr (RowStep * ColumnStep == 1) {
      return widen(*first);
    } else {
      const bool whole = (row + 1) * RowStep <= rows && (column + 1) * ColumnStep <= columns;
      const std::uint32_t second = whole ? rounded_bits(first[RowStep == 2 ? stride : 1]) : 0U;
      return bit_cast<float>(rounded_bits(*first) | second << 16);
    }
  }

  HX_PACK void load(Packer::Vector& v, Index row, Index column) const {
    const T* first = at(row, column);
    if constexpr (ColumnStep == 2) {
      load_pairs(v, first);
    } else if constexpr (RowStep == 2) {
      Packer::Vector second;
      load_rounded(v, first);
      load_rounded(second, first + stride);
      pair_with(v, second);
    } else {
      Packer::load(v, first);
    }
  }
};

/// Words [rows, columns], cut into panels of 2^shift columns that follow one another.
struct Panels {
  float* data;
  Index row_stride;
  Index panel_stride;
  int shift;

  float* at(Index row, Index column) const {
    return data + (column >> shift) * panel_stride + row * row_stride +
           (column & ((Index{1} << shift) - 1));
  }
};

/// Reads the source in its stored order, asking for it some rows ahead: hardware prefetchers do not
/// follow short runs at a long stride.
template <bool Transpose, class T, int RowStep, int ColumnStep>
HX_PACK __attribute__((flatten)) void pack_words(const Words<T, RowStep, ColumnStep> source,
                                                 const Panels to) {
  constexpr int band = Transpose ? Packer::lanes : 1;
  const Index band_rows = source.rows / RowStep / band * band;
  const Index vector_columns = source.columns / ColumnStep / Packer::lanes * Packer::lanes;
  const auto ahead = static_cast<std::size_t>(16 * source.stride) * sizeof(T);

  for (Index row = 0; row < band_rows; row += band) {
    for (Index column = 0; column < vector_columns; column += Packer::lanes) {
      Packer::Vector v[band];
      HX_UNROLL
      for (int i = 0; i < band; ++i) {
        source.load(v[i], row + i, column);
        for (int half = 0; half < RowStep; ++half) {
          prefetch_past<CacheLevel::l2>(source.at(row + i, column) + half * source.stride, ahead);
        }
      }
      if constexpr (Transpose) transpose(v);
      float* first = Transpose ? to.at(column, row) : to.at(row, column);
      HX_UNROLL
      for (int i = 0; i < band; ++i) Packer::store(first + i * to.row_stride, v[i]);
    }
  }

  const Index word_columns = ceil_div(source.columns, ColumnStep);
  for (Index row = 0; row < ceil_div(source.rows, RowStep); ++row) {
    for (Index column = row < band_rows ? vector_columns : 0; column < word_columns; ++column) {
      *(Transpose ? to.at(column, row) : to.at(row, column)) = source.word(row, column);
    }
  }
}

}  // namespace hyperexpert::detail::cpu

#endif
