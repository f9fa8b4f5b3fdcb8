#pragma once

// Copies a block of a factor into the layout that the packed kernel reads. The unit is a 32-bit
// word: one float, one widened bfloat16, or a pair of bfloat16 that are neighbours along k.

#include <cstdint>

#include "hyperexpert/backend/cpu/vectors.hpp"
#include "hyperexpert/core/math.hpp"

#ifdef HX_X86

namespace hyperexpert::detail::cpu {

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
      const std::uint32_t second = whole ? first[RowStep == 2 ? stride : 1].bits : 0U;
      return bit_cast<float>(first->bits | second << 16);
    }
  }

  HX_AVX2 void eight_words(Avx2::Vector& v, Index row, Index column) const {
    const T* first = at(row, column);
    if constexpr (ColumnStep == 2) {
      v.value = _mm256_castsi256_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(first)));
    } else if constexpr (RowStep == 2) {
      Avx2::Vector second;
      Avx2::load(v, first);
      Avx2::load(second, first + stride);
      const __m256i low = _mm256_srli_epi32(_mm256_castps_si256(v.value), 16);
      v.value = _mm256_or_ps(_mm256_castsi256_ps(low), second.value);
    } else {
      Avx2::load(v, first);
    }
  }
};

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
HX_AVX2 __attribute__((flatten)) void pack_words(const Words<T, RowStep, ColumnStep> source,
                                                 const Panels to) {
  constexpr int band = Transpose ? 8 : 1;
  const Index band_rows = source.rows / RowStep / band * band;
  const Index vector_columns = source.columns / ColumnStep / 8 * 8;
  const auto ahead = static_cast<std::size_t>(16 * source.stride) * sizeof(T);

  for (Index row = 0; row < band_rows; row += band) {
    for (Index column = 0; column < vector_columns; column += 8) {
      Avx2::Vector v[band];
      HX_UNROLL
      for (int i = 0; i < band; ++i) {
        source.eight_words(v[i], row + i, column);
        for (int half = 0; half < RowStep; ++half) {
          prefetch_past<CacheLevel::l2>(source.at(row + i, column) + half * source.stride, ahead);
        }
      }
      if constexpr (Transpose) transpose(v);
      float* first = Transpose ? to.at(column, row) : to.at(row, column);
      HX_UNROLL
      for (int i = 0; i < band; ++i) Avx2::store(first + i * to.row_stride, v[i]);
    }
  }

  const Index word_columns = ceil_div(source.columns, ColumnStep);
  for (Index row = 0; row < ceil_div(source.rows, RowStep); ++row) {
    for (Index column = row < band_rows ? vector_columns : 0; column < word_columns; ++column) {
      *(Transpose ? to.at(column, row) : to.at(row, column)) = source.word(row, column);
    }
  }
}

/// Packs `lines` × `depth` elements. The source has k along its rows or down its columns, and so
/// can the copy.
template <bool Pairs, bool CopyAlongK, class T>
void pack(const T* data, Index stride, bool along_k, Index lines, Index depth, const Panels& to) {
  constexpr int step = Pairs ? 2 : 1;
  if (along_k) {
    pack_words<!CopyAlongK>(Words<T, 1, step>{data, stride, lines, depth}, to);
  } else {
    pack_words<CopyAlongK>(Words<T, step, 1>{data, stride, depth, lines}, to);
  }
}

}  // namespace hyperexpert::detail::cpu

#endif
