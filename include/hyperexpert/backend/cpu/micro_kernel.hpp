#pragma once

// The one micro-kernel of the fp32 and bf16 products, over the traits of any instruction set.

#include "hyperexpert/backend/cpu/vectors.hpp"

namespace hyperexpert::detail::cpu {

inline constexpr int tile_rows = 6;

/// Six rows of a against a packed block of b: out = start + a · b, in whole tiles.
struct Strip {
  const float* a[tile_rows];
  const float* b;
  Index words;
  Index columns;
  const float* start;  // optional; it has out's stride
  float* out;
  Index stride;
};

/// The micro-kernel: `Vectors` vectors of each of the strip's rows, from `column` on.
template <class Isa, int Vectors>
HX_INLINE void multiply_tile(const Strip& strip, Index column) {
  constexpr Index panel_width = Isa::tile_vectors * Isa::lanes;
  typename Isa::Vector sums[tile_rows][Vectors];
  HX_UNROLL
  for (int row = 0; row < tile_rows; ++row) {
    HX_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Isa::broadcast(sums[row][v], 0);
      __builtin_prefetch(strip.out + row * strip.stride + column + v * Isa::lanes, 1);
    }
  }

  const float* b = strip.b + column * strip.words;
  for (Index k = 0; k < strip.words; ++k) {
    typename Isa::Vector b_row[Vectors];
    HX_UNROLL
    for (int v = 0; v < Vectors; ++v) Isa::load(b_row[v], b + k * panel_width + v * Isa::lanes);
    HX_UNROLL
    for (int row = 0; row < tile_rows; ++row) {
      typename Isa::Vector a;
      Isa::broadcast(a, strip.a[row][k]);
      HX_UNROLL
      for (int v = 0; v < Vectors; ++v) Isa::multiply_add(sums[row][v], a, b_row[v]);
    }
  }

  const float* start = strip.start;
  float* out = strip.out;
  const Index stride = strip.stride;
  HX_UNROLL
  for (int row = 0; row < tile_rows; ++row) {
    HX_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Index at = row * stride + column + v * Isa::lanes;
      if (start != nullptr) {
        typename Isa::Vector before;
        Isa::load(before, start + at);
        Isa::add(sums[row][v], before);
      }
      Isa::store(out + at, sums[row][v]);
    }
  }
}

/// Writes the columns rounded up to half a tile.
template <class Isa>
void multiply_strip(const Strip& strip) {
  constexpr Index width = Isa::tile_vectors * Isa::lanes;
  Isa::run([&] {
    Index column = 0;
    for (; column + width / 2 < strip.columns; column += width) {
      multiply_tile<Isa, Isa::tile_vectors>(strip, column);
    }
    if (column < strip.columns) multiply_tile<Isa, Isa::tile_vectors / 2>(strip, column);
  });
}

}  // namespace hyperexpert::detail::cpu
