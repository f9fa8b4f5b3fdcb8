#pragma once

// The innermost loops of the sparse products: four of one code's rows against that code's tokens.
// Every vector of a token that comes from the L2 cache feeds four multiply-adds, which is what it
// takes to keep them busy.

#include "hyperexpert/backend/cpu/dot_kernel.hpp"
#include "hyperexpert/core/math.hpp"

namespace hyperexpert::detail::cpu {

inline constexpr int code_rows = dot_columns;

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
    for (int i = 0; i < code_rows * vectors; ++i)
      Isa::broadcast(sums[i / vectors][i % vectors], 0.0F);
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
