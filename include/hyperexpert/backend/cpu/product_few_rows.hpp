#pragma once

// The product of a few dozen rows with weights [n, k]: an MoE's expert, or a batch that decodes.
// Packing the weights would cost as much as multiplying them. So four of their rows at a time meet
// all rows of a, where they lie or from the L1 cache, while the next four are on their way.

#include <algorithm>

#include "hyperexpert/backend/cpu/pack_lines.hpp"
#include "hyperexpert/backend/cpu/tile_kernels.hpp"

#if defined(HX_X86) || defined(HX_NEON)

namespace hyperexpert::detail::cpu {

/// Below this, summing the lanes takes longer than transposing b.
inline constexpr Index least_dot_depth = 128;

/// For m ≤ kernel.few_rows, with b transposed and a not.
template <class T, class Out>
void few_rows_product(const Product<T, Out>& whole, const TileKernel& kernel) {
  constexpr Index most_rows = 48;
  constexpr Index most_columns = 4096;
  constexpr Index most_blocks = 4;  // of k, whose rows of a stay in the L2 cache together
  constexpr Index rooms = most_blocks * most_rows + dot_columns;
  constexpr Index sums_size = most_rows * (most_columns + row_padding);
  constexpr Index rooms_size = rooms * (2 * max_words + row_padding);
  auto* sums = product_scratch<float, sums_size + rooms_size + rooms>();
  float* room = sums + sums_size;
  float* scales = room + rooms_size;

  // Floats need no scale, so their blocks are longer, and their lanes are totalled less often.
  const Index depth = kernel.word == Word::single ? even_blocks(whole.k, 2 * max_words, 32)
                                                  : kernel.block_depth(whole.k);
  const Index span = most_blocks * depth / (kernel.word == Word::fixed_pair ? 1 : 2);
  const Index stride = padded_stride(kernel.words(depth));
  const auto width = [&](Index count) { return round_up(kernel.words(count), kernel.lanes); };
  const auto prepared = [&](const Lines<T>& lines, Index place, Index rows_ahead) {
    return word_rows(kernel.word, lines, width(lines.depth), room + place * stride, stride,
                     scales + place, rows_ahead);
  };

  for (Index left = 0; left < whole.n; left += most_columns) {
    const Product<T, Out> p = block_of(whole, 0, whole.m, left, most_columns);
    const Index sums_stride = padded_stride(p.n);
    std::fill_n(sums, p.m * sums_stride, 0.0F);
    for (Index first = 0; first < p.k; first += span) {
      const Index blocks = ceil_div(smaller(span, p.k - first), depth);
      const auto count = [&](Index block) { return smaller(depth, p.k - first - block * depth); };
      const auto weights = [&](Index column, Index block) {
        return columns_of(from(p.b, first + block * depth, smaller(column, p.n - 1)),
                          smaller(dot_columns, p.n - column), count(block));
      };
      WordRows<float> x[most_blocks];
      for (Index block = 0; block < blocks; ++block) {
        x[block] = prepared(rows_of(from(p.a, 0, first + block * depth), p.m, count(block)),
                            dot_columns + block * p.m, 4);
      }
      for (Index column = 0; column < p.n; column += dot_columns) {
        for (Index block = 0; block < blocks; ++block) {
          const Lines<T> own = weights(column, block);
          kernel.multiply_dots({x[block], nullptr, p.m, prepared(own, 0, 0), own.count,
                                width(own.depth), sums + column, sums_stride,
                                lookahead(weights(column + Index{2} * dot_columns, block))});
        }
      }
    }
    finish(p, sums, sums_stride);
  }
}

}  // namespace hyperexpert::detail::cpu

#endif
