#pragma once

// The product for many rows, blocked for the caches as Goto and van de Geijn describe. A packed
// block of b stays in L2 while strips of six rows of a pass over it, and a tile of c stays in
// registers for a whole block of k. The large operand, the weights, is read from memory once.

#include "hyperexpert/backend/cpu/pack_lines.hpp"
#include "hyperexpert/backend/cpu/product_parts.hpp"
#include "hyperexpert/backend/cpu/tile_kernels.hpp"

namespace hyperexpert::detail::cpu {

#if defined(HX_X86) || defined(HX_NEON)

/// One thread's packed product. Its scratch has a fixed size, whatever the matrices' are.
template <class T, class Out>
class PackedProduct {
 public:
  static void run(const Product<T, Out>& whole, const TileKernel& kernel) {
    const Index rows = even_blocks(whole.m, max_rows, tile_rows);
    const Index columns = even_blocks(whole.n, max_columns, kernel.block_columns);
    for (Index row = 0; row < whole.m; row += rows) {
      for (Index column = 0; column < whole.wanted_columns(row + rows); column += columns) {
        PackedProduct(block_of(whole, row, rows, column, columns), kernel).multiply();
      }
    }
  }

 private:
  static constexpr Index max_rows = 1032;
  static constexpr Index max_columns = 1536;
  static constexpr Index b_size = max_words * 256;
  static constexpr Index a_size = max_rows * (max_words + row_padding);
  static constexpr Index sums_size = max_rows * (max_columns + row_padding);

  PackedProduct(const Product<T, Out>& p, const TileKernel& kernel)
      : p_(p),
        kernel_(kernel),
        b_(product_scratch<float, b_size + a_size + sums_size + 256 + max_rows>()),
        a_(b_ + b_size),
        sums_(a_ + a_size),
        b_scales_(sums_ + sums_size),
        a_scales_(b_scales_ + 256) {}

  void multiply() {
    const Index depth = kernel_.block_depth(p_.k);
    for (Index k = 0; k < p_.k; k += depth) {
      const Index count = smaller(depth, p_.k - k);
      const Factor<float> a = prepare_a(k, count);
      for (Index column = 0; column < p_.wanted_columns(p_.m); column += kernel_.block_columns) {
        pack_b(k, count, column);
        multiply_block(a, kernel_.words(count), column, k == 0, k + count == p_.k);
      }
    }
  }

  /// Rows of words along k. Floats that lie so already are copied only if read many times.
  Factor<float> prepare_a(Index k, Index count) const {
    const Factor<T> a = from(p_.a, 0, k);
    if constexpr (std::same_as<T, float>) {
      if (kernel_.word == Word::single && !a.transposed && p_.n <= 4 * kernel_.block_columns)
        return a;
    }
    const Index stride = padded_stride(kernel_.words(count));
    pack_lines(kernel_.word, rows_of(a, p_.m, count), in_rows(a_, stride), a_scales_);
    return {a_, stride};
  }

  /// The last panel is not padded: what lies there only reaches sums that are thrown away.
  void pack_b(Index k, Index count, Index column) const {
    const Index columns = smaller(kernel_.block_columns, p_.n - column);
    pack_lines(kernel_.word, columns_of(from(p_.b, k, column), columns, count),
               in_panels(b_, kernel_.panel_width, kernel_.words(count)), b_scales_);
  }

  /// Whole tiles of a float result are summed in c itself, and all others in scratch.
  void multiply_block(const Factor<float>& a, Index words, Index column, bool first, bool last) {
    const Index panel_width = kernel_.panel_width;
    const Index sums_stride = round_up(p_.n, panel_width) + row_padding;
    const Product<T, Out> block = block_of(p_, 0, p_.m, column, kernel_.block_columns);
    for (Index row = 0; row < p_.m; row += tile_rows) {
      const Index wanted = block.wanted_columns(row + tile_rows);
      if (wanted <= 0) continue;
      const Index columns = smaller(block.n, round_up(wanted, panel_width / 2));
      float* sums = first && last ? sums_ : sums_ + row * sums_stride + column;
      Strip strip{{},   b_,          words,           columns,   first ? nullptr : sums,
                  sums, sums_stride, a_scales_ + row, b_scales_, smaller(tile_rows, p_.m - row)};
      for (Index i = 0; i < tile_rows; ++i) {
        strip.a[i] = a.data + smaller(row + i, p_.m - 1) * a.stride;
      }
      if constexpr (std::same_as<Out, float>) {
        if (row + tile_rows <= p_.m && block.n % (panel_width / 2) == 0 && p_.bias == nullptr) {
          const float* start = first ? block.addend : block.c;
          strip.start = start != nullptr ? start + row * block.c_stride : nullptr;
          strip.out = block.c + row * block.c_stride;
          strip.stride = block.c_stride;
        }
      }
      const bool finishes = last && strip.out == sums;
      for (Index i = 0; finishes && i < strip.rows; ++i)
        prefetch_run(block.c + (row + i) * block.c_stride, 0, columns * Index{sizeof(Out)});
      kernel_.multiply_strip(strip);
      if (finishes) finish(block_of(block, row, tile_rows, 0, columns), sums, sums_stride);
    }
  }

  Product<T, Out> p_;
  const TileKernel& kernel_;
  float* b_;
  float* a_;
  float* sums_;
  float* b_scales_;
  float* a_scales_;
};

#endif

}  // namespace hyperexpert::detail::cpu
