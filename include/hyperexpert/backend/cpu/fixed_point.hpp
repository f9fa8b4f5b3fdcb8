#pragma once

// Rounds lines of a factor to int16. Each is first scaled to a length of at most 32,700, so by
// Cauchy and Schwarz no sum of products of two lines, nor any part of one, passes 2³¹. The error is
// about √depth / 110,000 of a line's length. A scale belongs to one line, so one token's values
// never reach another's result, and a line that is not finite gets a scale that is not.

#include <cmath>
#include <concepts>
#include <cstdint>

#include "hyperexpert/backend/cpu/pack_words.hpp"
#include "hyperexpert/backend/cpu/team.hpp"
#include "hyperexpert/core/kernels/weight_pointer.hpp"

#if defined(HX_X86) || defined(HX_NEON)

namespace hyperexpert::detail::cpu {

/// Longer blocks of k lose accuracy, and shorter ones time.
inline constexpr Index most_fixed_depth = 640;

/// The kernels read pairs of these as words.
using Fixed __attribute__((may_alias)) = std::int16_t;

/// What to multiply a line by, so that the sum of its squares neither overflows nor vanishes, given
/// that sum without it.
inline float safe_unit(float squares) {
  return select(squares < 1e-30F, 0x1p80F, select(squares > 1e38F, 0x1p-70F, 1.0F));
}

/// What takes a line to its length. For bfloat16 it is a power of two, which keeps most values
/// exactly.
template <class T>
float fixed_factor(float squares, float unit) {
  const float factor = 32700 * unit / std::sqrt(squares);
  const float finite = select(factor > 0x1p126F, 0x1p126F, factor);
  if (std::same_as<T, float> || std::isnan(finite)) return finite;
  return bit_cast<float>(bit_cast<std::uint32_t>(finite) & 0xff800000);
}

HX_INLINE std::uint32_t fixed_bits(float x, float factor) {
  return bit_cast<std::uint32_t>(x * factor + integer_shift);
}

#ifdef HX_X86

/// The even and the odd of sixteen elements.
HX_AVX2 inline void load_apart(Avx2::Vector& even, Avx2::Vector& odd, const bfloat16* from) {
  const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  even.value = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
  odd.value = _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(-0x10000)));
}

/// Low halves of `even` and `odd`, as pairs.
HX_AVX2 inline void store_pairs(void* to, const Avx2::Vector& even, const Avx2::Vector& odd) {
  const __m256i high = _mm256_slli_epi32(_mm256_castps_si256(odd.value), 16);
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm256_blend_epi16(_mm256_castps_si256(even.value), high, 0xaa));
}

HX_AVX2 inline void load_apart(Avx2::Vector& even, Avx2::Vector& odd, const float* from) {
  const __m256 first = _mm256_loadu2_m128(from + 8, from);
  const __m256 second = _mm256_loadu2_m128(from + 12, from + 4);
  even.value = _mm256_shuffle_ps(first, second, 0x88);
  odd.value = _mm256_shuffle_ps(first, second, 0xdd);
}

/// out[32] = values[32] · factor / 512, rounded.
HX_AVX2 inline void scale_group(const std::int8_t* values, std::int16_t factor, Fixed* out) {
  const __m256i factors = _mm256_set1_epi16(factor);
  HX_UNROLL
  for (int i = 0; i < 2; ++i) {
    const __m256i wide =
        _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(values) + i));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out) + i,
                        _mm256_mulhrs_epi16(_mm256_slli_epi16(wide, 6), factors));
  }
}

#else

inline void load_apart(Neon::Vector& even, Neon::Vector& odd, const bfloat16* from) {
  const uint16x4x2_t halves = vld2_u16(reinterpret_cast<const std::uint16_t*>(from));
  even.value = vreinterpretq_f32_u32(vshll_n_u16(halves.val[0], 16));
  odd.value = vreinterpretq_f32_u32(vshll_n_u16(halves.val[1], 16));
}

inline void load_apart(Neon::Vector& even, Neon::Vector& odd, const float* from) {
  const float32x4x2_t both = vld2q_f32(from);
  even.value = both.val[0];
  odd.value = both.val[1];
}

inline void store_pairs(void* to, const Neon::Vector& even, const Neon::Vector& odd) {
  vst1q_u16(static_cast<std::uint16_t*>(to),
            vtrn1q_u16(vreinterpretq_u16_f32(even.value), vreinterpretq_u16_f32(odd.value)));
}

#endif

/// Rounds even · factors and odd · factors, and stores them as pairs.
HX_INLINE void store_fixed(void* to, const Packer::Vector& even, const Packer::Vector& odd,
                           const Packer::Vector& factors) {
  Packer::Vector low, high;
  Packer::broadcast(low, integer_shift);
  Packer::broadcast(high, integer_shift);
  Packer::multiply_add(low, even, factors);
  Packer::multiply_add(high, odd, factors);
  store_pairs(to, low, high);
}

/// Returns the scale: row ≈ scale · out.
template <class T>
HX_INLINE float fix_row(const T* row, Index depth, Fixed* out) {
  constexpr Index step = Index{4} * Packer::lanes;
  const Index body = depth / step * step;
  Packer::Vector v[4];
  Packer::Vector sums[4] = {};
  for (Index i = 0; i < body; i += step) {
    HX_UNROLL
    for (Index j = 0; j < 4; ++j) {
      if constexpr (std::same_as<T, float>) {
        Packer::load(v[j], row + i + j * Packer::lanes);
      } else if (j % 2 == 0) {
        load_apart(v[j], v[j + 1], row + i + j * Packer::lanes);
      }
      Packer::multiply_add(sums[j], v[j], v[j]);
    }
  }
  Packer::add(sums[0], sums[1]);
  Packer::add(sums[2], sums[3]);
  Packer::add(sums[0], sums[2]);
  float squares = Packer::total(sums[0]);
  for (Index i = body; i < depth; ++i) squares += row[i] * row[i];
  const float unit = safe_unit(squares);
  if (unit != 1)
    squares = Team::sum(depth, [=](Index i) { return (row[i] * unit) * (row[i] * unit); });

  const float factor = fixed_factor<T>(squares, unit);
  Packer::broadcast(v[2], factor);
  for (Index i = 0; i < body; i += step) {
    HX_UNROLL
    for (Index j = 0; j < step; j += step / 2) {
      load_apart(v[0], v[1], row + i + j);
      store_fixed(out + i + j, v[0], v[1], v[2]);
    }
  }
  for (Index i = body; i < depth; ++i) out[i] = static_cast<Fixed>(fixed_bits(row[i], factor));
  return 1 / factor;
}

/// [lines, depth] into rows of words `out_stride` apart. An odd last element is paired with zero.
template <class T>
HX_OUTLINE void fix_rows(const T* data, Index stride, Index lines, Index depth, float* out,
                         Index out_stride, float* scales, Index rows_ahead) {
  Packer::run([=] {
    constexpr Index bytes = sizeof(T);
    for (Index line = 0; line < lines; ++line) {
      const T* row = data + line * stride;
      if (rows_ahead > 0) prefetch_run(row, rows_ahead * stride * bytes, depth * bytes);
      auto* pairs = reinterpret_cast<Fixed*>(out + line * out_stride);
      scales[line] = fix_row(row, depth, pairs);
      if (depth % 2 == 1) pairs[depth] = 0;
    }
  });
}

/// The most columns that `fix_columns` takes.
inline constexpr Index fixed_band = 128;

/// [depth, lines] into words [depth / 2, lines], in panels of `width` columns. A panel's rows are
/// `width` apart.
template <class T>
HX_OUTLINE void fix_columns(const T* data, Index stride, Index lines, Index depth, float* out,
                            Index width, float* scales) {
  Packer::run([=] {
    constexpr Index bytes = sizeof(T);
    float units[fixed_band];
    float factors[fixed_band];  // first the sums of squares
    Team::for_each(lines, [&](Index i) { units[i] = 1; });
    for (int pass = 0, unsafe = 1; pass < 2 && unsafe > 0; ++pass) {
      if (pass > 0) Team::for_each(lines, [&](Index i) { units[i] = safe_unit(factors[i]); });
      Team::for_each(lines, [&](Index i) { factors[i] = 0; });
      Index k = 0;
      for (; pass == 0 && k + 4 <= depth; k += 4) {
        const T* row = data + k * stride;
        for (Index j = 0; j < 4; ++j) prefetch_run(row, (16 + j) * stride * bytes, lines * bytes);
        Team::for_each(lines, [&](Index i) {
          const float a = row[i], b = row[stride + i];
          const float c = row[2 * stride + i], d = row[3 * stride + i];
          factors[i] = factors[i] + a * a + b * b + c * c + d * d;
        });
      }
      for (; k < depth; ++k) {
        const T* row = data + k * stride;
        Team::for_each(lines,
                       [&](Index i) { factors[i] += (row[i] * units[i]) * (row[i] * units[i]); });
      }
      unsafe = Team::sum(lines, [&](Index i) { return int{safe_unit(factors[i]) != 1}; });
    }
    for (Index i = 0; i < lines; ++i) {
      factors[i] = fixed_factor<T>(factors[i], units[i]);
      scales[i] = 1 / factors[i];
    }

    const Index words = ceil_div(depth, 2);
    for (Index word = 0; word < words; ++word) {
      const T* low = data + 2 * word * stride;
      const bool whole = 2 * word + 1 < depth;
      for (Index first = 0; first < lines; first += width) {
        float* to = out + first * words + word * width - first;
        const Index end = smaller(first + width, lines);
        Index i = first;
        for (; whole && i + Packer::lanes <= end; i += Packer::lanes) {
          Packer::Vector even, odd, factor;
          Packer::load(even, low + i);
          Packer::load(odd, low + stride + i);
          Packer::load(factor, factors + i);
          store_fixed(to + i, even, odd, factor);
        }
        for (; i < end; ++i) {
          const std::uint32_t high = whole ? fixed_bits(low[stride + i], factors[i]) : 0;
          to[i] = bit_cast<float>((fixed_bits(low[i], factors[i]) & 0xffff) | high << 16);
        }
      }
    }
  });
}

#ifdef HX_X86
/// `fix_rows` for whole groups of 8-bit weights. A row's length is bounded from its scales alone,
/// which gives away a bit that such weights never had.
HX_OUTLINE void fix_groups(Int8Pointer data, Index stride, Index lines, Index depth, float* out,
                           Index out_stride, float* scales, Index rows_ahead) {
  Avx2::run([=] {
    const Index groups = depth / int8_group;
    for (Index line = 0; line < lines; ++line) {
      const Int8Pointer row = data + line * stride;
      const bfloat16* own = row.scale(0);
      if (rows_ahead > 0) prefetch_run(row.bytes(), rows_ahead * stride, depth);
      prefetch_past<CacheLevel::l2>(own, static_cast<std::size_t>(stride));  // 16 rows on
      float squares = 0;
      for (Index g = 0; g < groups; ++g) squares += own[g] * own[g];
      const float unit = safe_unit(squares);
      if (unit != 1)
        squares = Team::sum(groups, [=](Index g) { return (own[g] * unit) * (own[g] * unit); });
      const float factor = fixed_factor<float>(squares, unit) / 725;  // 128 √32
      scales[line] = 1 / factor;
      auto* to = reinterpret_cast<Fixed*>(out + line * out_stride);
      for (Index g = 0; g < groups; ++g) {
        scale_group(row.bytes() + g * int8_group,
                    static_cast<Fixed>(fixed_bits(own[g] * factor, 512)), to + g * int8_group);
      }
    }
  });
}
#endif

}  // namespace hyperexpert::detail::cpu

#endif
