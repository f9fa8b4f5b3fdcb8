#pragma once

// The innermost loops of the sparse products: four of one code's rows against that code's tokens.
// Every vector of a token that comes from the L2 cache feeds four multiply-adds, which is what it
// takes to keep them busy.

#include "hyperexpert/backend/cpu/vectors.hpp"
#include "hyperexpert/core/math.hpp"

namespace hyperexpert::detail::cpu {

inline constexpr int code_rows = 4;

/// Asks for the next code's weights a few lines at a time. All at once, they would stall the core.
struct Lookahead {
  static constexpr Index line = 64;

  const void* first = nullptr;
  Index stride = 0;  // in bytes, between the rows
  Index rows = 0;
  Index left = 0;  // bytes of each row
  Index done = 0;

  HX_INLINE void fetch(Index lines) {
    for (; lines > 0 && left > 0; --lines, left -= line, done += line) {
      for (Index j = 0; j < rows; ++j)
        prefetch_past<CacheLevel::l2>(first, static_cast<std::size_t>(j * stride + done));
    }
  }
};

/// One code's work within a slab of columns.
template <class A>
struct CodeTile {
  Index width;          // a multiple of the instruction set's panel
  A* slab;              // [tokens, width]
  A* weights;           // [code_rows, width]
  Index rows;           // those of them that count
  const Index* tokens;  // the code's
  Index count;
  Index r;  // between two tokens' values
  Lookahead ahead;

  /// A row that does not count repeats the last value.
  Index value_at(Index i, Index j) const { return i * r + smaller(j, rows - 1); }
};

template <class Isa, class A>
HX_INLINE void totals(Isa /*tag*/, const typename Isa::Vector (&sums)[code_rows], A* out)
  requires requires { &Isa::total; }
{
  for (int j = 0; j < code_rows; ++j) out[j] = Isa::total(sums[j]);
}

#ifdef HX_X86
/// Four totals for little more than the price of one. The masked forms spare g++ 12's warnings.
HX_AVX512 inline void totals(Avx512 /*tag*/, const Avx512::Vector (&sums)[code_rows], float* out) {
  __m512 pairs[2];
  for (Index i = 0; i < 2; ++i) {
    const __m512 a = sums[2 * i].value;
    const __m512 b = sums[2 * i + 1].value;
    pairs[i] = _mm512_maskz_unpacklo_ps(0xffff, a, b) + _mm512_maskz_unpackhi_ps(0xffff, a, b);
  }
  const __m512 fours = _mm512_maskz_shuffle_ps(0xffff, pairs[0], pairs[1], 0x44) +
                       _mm512_maskz_shuffle_ps(0xffff, pairs[0], pairs[1], 0xee);
  const __m256 halves =
      _mm512_maskz_extractf32x8_ps(0xff, fours, 0) + _mm512_maskz_extractf32x8_ps(0xff, fours, 1);
  _mm_storeu_ps(out, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}
#endif

/// values[i, j] += slab[token i] · weights[j], for several tokens at a time.
template <class Isa, class A>
HX_INLINE void tile_dots(CodeTile<A> tile, A* values) {
  constexpr int group = Isa::tile_vectors;
  for (Index first = 0; first < tile.count; first += group) {
    tile.ahead.fetch(2);
    const A* x[group];
    typename Isa::Vector sums[group][code_rows];
    HX_UNROLL
    for (int i = 0; i < group; ++i) {
      x[i] = tile.slab + tile.tokens[smaller(first + i, tile.count - 1)] * tile.width;
      HX_UNROLL
      for (int j = 0; j < code_rows; ++j) Isa::broadcast(sums[i][j], 0);
    }
    for (Index column = 0; column < tile.width; column += Isa::lanes) {
      typename Isa::Vector in[group];
      HX_UNROLL
      for (int i = 0; i < group; ++i) Isa::load(in[i], x[i] + column);
      HX_UNROLL
      for (int j = 0; j < code_rows; ++j) {
        typename Isa::Vector weight;
        Isa::load(weight, tile.weights + j * tile.width + column);
        HX_UNROLL
        for (int i = 0; i < group; ++i) Isa::multiply_add(sums[i][j], in[i], weight);
      }
    }
    A dots[group][code_rows];
    HX_UNROLL
    for (int i = 0; i < group; ++i) totals(Isa{}, sums[i], dots[i]);
    for (Index i = 0; i < smaller(group, tile.count - first); ++i) {
      A* out = values + (first + i) * tile.r;
      if (tile.rows == code_rows) {
        HX_INDEPENDENT
        for (Index j = 0; j < code_rows; ++j) out[j] += dots[i][j];
      } else {
        for (Index j = 0; j < tile.rows; ++j) out[j] += dots[i][j];
      }
    }
  }
}

/// slab[token i] += Σ values[i, j] weights[j], with a panel of the weights in registers.
template <class Isa, class A>
HX_INLINE void tile_sums(CodeTile<A> tile, const A* values) {
  constexpr int vectors = Isa::tile_vectors;
  for (Index column = 0; column < tile.width; column += vectors * Isa::lanes) {
    tile.ahead.fetch(vectors);
    typename Isa::Vector weights[code_rows][vectors];
    HX_UNROLL
    for (int j = 0; j < code_rows; ++j) {
      HX_UNROLL
      for (int v = 0; v < vectors; ++v)
        Isa::load(weights[j][v], tile.weights + j * tile.width + column + v * Isa::lanes);
    }
    for (Index i = 0; i < tile.count; ++i) {
      A* y = tile.slab + tile.tokens[i] * tile.width + column;
      typename Isa::Vector sums[vectors];
      HX_UNROLL
      for (int v = 0; v < vectors; ++v) Isa::load(sums[v], y + v * Isa::lanes);
      HX_UNROLL
      for (int j = 0; j < code_rows; ++j) {
        typename Isa::Vector value;
        Isa::broadcast(value, values[tile.value_at(i, j)]);
        HX_UNROLL
        for (int v = 0; v < vectors; ++v) Isa::multiply_add(sums[v], value, weights[j][v]);
      }
      HX_UNROLL
      for (int v = 0; v < vectors; ++v) Isa::store(y + v * Isa::lanes, sums[v]);
    }
  }
}

/// weights[j] = Σ values[i, j] slab[token i], with a panel of those sums in registers.
template <class Isa, class A>
HX_INLINE void tile_gradient(CodeTile<A> tile, const A* values) {
  constexpr int vectors = Isa::tile_vectors;
  for (Index column = 0; column < tile.width; column += vectors * Isa::lanes) {
    tile.ahead.fetch(vectors);
    typename Isa::Vector sums[code_rows][vectors];
    HX_UNROLL
    for (int i = 0; i < code_rows * vectors; ++i) Isa::broadcast(sums[i / vectors][i % vectors], 0);
    for (Index i = 0; i < tile.count; ++i) {
      const A* x = tile.slab + tile.tokens[i] * tile.width + column;
      typename Isa::Vector in[vectors];
      HX_UNROLL
      for (int v = 0; v < vectors; ++v) Isa::load(in[v], x + v * Isa::lanes);
      HX_UNROLL
      for (int j = 0; j < code_rows; ++j) {
        typename Isa::Vector value;
        Isa::broadcast(value, values[tile.value_at(i, j)]);
        HX_UNROLL
        for (int v = 0; v < vectors; ++v) Isa::multiply_add(sums[j][v], value, in[v]);
      }
    }
    HX_UNROLL
    for (int j = 0; j < code_rows; ++j) {
      HX_UNROLL
      for (int v = 0; v < vectors; ++v)
        Isa::store(tile.weights + j * tile.width + column + v * Isa::lanes, sums[j][v]);
    }
  }
}

}  // namespace hyperexpert::detail::cpu
