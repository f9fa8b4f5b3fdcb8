#pragma once

// Takes a block of a factor, of any type and layout, to the words and the layout of a kernel.

#include <algorithm>

#include "hyperexpert/backend/cpu/dot_kernel.hpp"
#include "hyperexpert/backend/cpu/fixed_point.hpp"
#include "hyperexpert/backend/cpu/pack_words.hpp"
#include "hyperexpert/backend/cpu/product_parts.hpp"
#include "hyperexpert/backend/cpu/widen_rows.hpp"

#if defined(HX_X86) || defined(HX_NEON)

namespace hyperexpert::detail::cpu {

/// Rows of a or columns of b, each `depth` elements along k.
template <class T>
struct Lines {
  WeightPointer<T> data;
  Index stride;
  bool along_k;  // whether a stored row is a line
  Index count;
  Index depth;

  Lines part(Index first, Index most) const {
    return {data + (along_k ? first * stride : first), stride, along_k,
            smaller(most, count - first), depth};
  }
};

template <class T>
Lines<T> rows_of(const Factor<T>& a, Index count, Index depth) {
  return {{a.data, a.int8}, a.stride, !a.transposed, count, depth};
}

template <class T>
Lines<T> columns_of(const Factor<T>& b, Index count, Index depth) {
  return {{b.data, b.int8}, b.stride, b.transposed, count, depth};
}

/// Where packed lines go: each in a row of its own, or side by side in panels.
struct Packed {
  Panels words;
  bool along_k;

  /// From this line on, which in panels is the first of one.
  Packed from(Index line) const {
    Packed rest = *this;
    rest.words.data = along_k ? words.at(line, 0) : words.at(0, line);
    return rest;
  }
};

inline Packed in_rows(float* data, Index stride) { return {{data, stride, 0, 32}, true}; }

inline Packed in_panels(float* data, Index width, Index words) {
  return {{data, width, width * words, __builtin_ctzll(static_cast<std::uint64_t>(width))}, false};
}

/// A cache line more than needed, so that the rows do not all fall into one set of the cache.
inline constexpr Index row_padding = 16;
inline Index padded_stride(Index words) { return round_up(words, 2 * row_padding) + row_padding; }

template <int PerWord, class T>
HX_OUTLINE void copy_lines(const Lines<T>& lines, const Packed& to) {
  const auto copy = [&](const auto& words) {
    if (lines.along_k == to.along_k) return pack_words<false>(words, to.words);
    pack_words<true>(words, to.words);
  };
  const T* data = lines.data.data;
  if (lines.along_k)
    return copy(Words<T, 1, PerWord>{data, lines.stride, lines.count, lines.depth});
  copy(Words<T, PerWord, 1>{data, lines.stride, lines.depth, lines.count});
}

/// Lines are rounded as they lie, and transposed afterwards, when they are half the size.
template <class T>
void fix_lines(const Lines<T>& lines, const Packed& to, float* scales, Index rows_ahead) {
  const Index words = ceil_div(lines.depth, 2);
  const auto by_row = [&](const Lines<T>& part, float* out, Index stride, float* own_scales) {
#ifdef HX_X86
    if (part.data.int8) {
      return fix_groups(part.data.int8, part.stride, part.count, part.depth, out, stride,
                        own_scales, rows_ahead);
    }
#endif
    fix_rows(part.data.data, part.stride, part.count, part.depth, out, stride, own_scales,
             rows_ahead);
  };
  if (lines.along_k && to.along_k) return by_row(lines, to.words.data, to.words.row_stride, scales);
  float* spare = thread_scratch<Packed, float>(fixed_band * most_fixed_depth / 2);
  const Index band = lines.along_k ? Packer::lanes : fixed_band;
  for (Index first = 0; first < lines.count; first += band) {
    const Lines<T> part = lines.part(first, band);
    const bool direct = !lines.along_k && !to.along_k;
    const Index stride = lines.along_k ? padded_stride(words) : band;
    if (lines.along_k) {
      by_row(part, spare, stride, scales + first);
    } else {
      fix_columns(part.data.data, part.stride, part.count, part.depth,
                  direct ? to.from(first).words.data : spare, direct ? to.words.row_stride : stride,
                  scales + first);
    }
    if (!direct)
      copy_lines<1>(Lines<float>{spare, stride, lines.along_k, part.count, words}, to.from(first));
  }
}

/// In fixed point it also writes a scale for each line. `rows_ahead` is how far to prefetch.
template <class T>
HX_OUTLINE void pack_lines(Word word, const Lines<T>& lines, const Packed& to, float* scales,
                           Index rows_ahead = 4) {
  const bool in_whole_groups =
      lines.along_k && (lines.data.int8.first | lines.stride | lines.depth) % int8_group == 0;
  if (lines.data.int8 && (word != Word::fixed_pair || !in_whole_groups)) {
    constexpr Index widest = 64;  // whole panels
    const Index band = lines.along_k ? Packer::lanes : widest;
    float* wide = thread_scratch<Int8Pointer, float>(widest * 2 * 512);
    for (Index first = 0; first < lines.count; first += band) {
      const Lines<T> part = lines.part(first, band);
      const Index stride = lines.along_k ? padded_stride(part.depth) : band;
      widen_rows(part.data, part.stride, part.along_k ? part.count : part.depth,
                 part.along_k ? part.depth : part.count, wide, stride);
      pack_lines(word, Lines<float>{wide, stride, part.along_k, part.count, part.depth},
                 to.from(first), scales + first, 0);
    }
  } else if (word == Word::fixed_pair) {
    fix_lines(lines, to, scales, rows_ahead);
  } else if (word == Word::bf16_pair) {
    copy_lines<2>(lines, to);
  } else {
    copy_lines<1>(lines, to);
  }
}

/// The lines as rows of `width` words, which end in zeros. Those that are such rows already stay
/// where they are, and others are packed into `room` [count, stride].
template <class T>
WordRows<float> word_rows(Word word, const Lines<T>& lines, Index width, float* room, Index stride,
                          float* scales, Index rows_ahead) {
  if (word == Word::single) {
    if constexpr (std::same_as<T, float>) {
      if (!lines.data.int8 && lines.depth == width) return {lines.data.data, lines.stride};
    }
    widen_rows(lines.data, lines.stride, lines.count, lines.depth, room, width);
    return {room, width};
  }
  pack_lines(word, lines, in_rows(room, stride), scales, rows_ahead);
  const Index words = ceil_div(lines.depth, 2);
  for (Index line = 0; line < lines.count && words < width; ++line)
    std::fill(room + line * stride + words, room + line * stride + width, 0.0F);
  return {room, stride, scales};
}

/// For asking for these lines, which lie along k, before they are needed.
template <class T>
Lookahead lookahead(const Lines<T>& lines) {
  const Index bytes = lines.data.element_bytes();
  return {lines.data.address(), lines.stride * bytes, lines.count, lines.depth * bytes};
}

}  // namespace hyperexpert::detail::cpu

#endif
