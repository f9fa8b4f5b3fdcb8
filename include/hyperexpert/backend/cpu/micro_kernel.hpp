#pragma once

// The one micro-kernel of the products for many rows, over the traits of any instruction set.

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
  const float* a_scales = nullptr;  // in fixed point: [tile_rows] and [columns]
  const float* b_scales = nullptr;
  Index rows = tile_rows;  // those that count; the others may be written too
};

template <class Isa, int Count>
inline constexpr int held_vectors = Count;

template <class Isa, int Count>
  requires(Isa::held_vectors < Count)
inline constexpr int held_vectors<Isa, Count> = Isa::held_vectors;

/// One row of words of a tile's second factor, as far as registers can hold it.
template <class Isa, int Count, class A = float>
class TileOperand {
 public:
  HX_INLINE void set(int i, const A* words) {
    words_[i] = words;
    if (i < held) Isa::load(vectors_[i], words);
  }

  /// sums[i] += a · b[i]
  HX_INLINE void multiply_add(typename Isa::Vector (&sums)[Count],
                              const typename Isa::Vector& a) const {
    HX_UNROLL
    for (int i = 0; i < held; ++i) Isa::multiply_add(sums[i], a, vectors_[i]);
    if constexpr (held < Count) {
      HX_UNROLL
      for (int i = held; i < Count; ++i) Isa::multiply_add(sums[i], a, words_[i]);
    }
  }

 private:
  static constexpr int held = held_vectors<Isa, Count>;

  typename Isa::Vector vectors_[Count];
  const A* words_[Count];
};

/// The micro-kernel: `Vectors` vectors from `column` on, of `Rows` rows from `top` on.
template <class Isa, int Rows, int Vectors>
HX_INLINE void multiply_tile(const Strip& strip, Index top, Index column) {
  constexpr Index panel_width = Isa::tile_vectors * Isa::lanes;
  const Index stride = strip.stride;
  const Index corner = top * stride + column;
  typename Isa::Vector sums[Rows][Vectors];
  HX_UNROLL
  for (int row = 0; row < Rows; ++row) {
    HX_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Isa::broadcast(sums[row][v], 0.0F);
      __builtin_prefetch(strip.out + corner + row * stride + v * Isa::lanes, 1);
    }
  }

  const float* b = strip.b + column * strip.words;
  for (Index k = 0; k < strip.words; ++k) {
    TileOperand<Isa, Vectors> b_row;
    HX_UNROLL
    for (int v = 0; v < Vectors; ++v) b_row.set(v, b + k * panel_width + v * Isa::lanes);
    HX_UNROLL
    for (int row = 0; row < Rows; ++row) {
      typename Isa::Vector a;
      Isa::broadcast(a, strip.a[top + row][k]);
      b_row.multiply_add(sums[row], a);
    }
  }

  const float* start = strip.start;
  float* out = strip.out;
  const float* a_scales = strip.a_scales;
  const float* b_scales = strip.b_scales;
  HX_UNROLL
  for (int row = 0; row < Rows; ++row) {
    HX_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Index at = corner + row * stride + v * Isa::lanes;
      typename Isa::Vector other;
      if constexpr (Isa::word == Word::fixed_pair) {
        Isa::to_floats(sums[row][v]);
        Isa::broadcast(other, a_scales[top + row]);
        Isa::scale(sums[row][v], other);
        Isa::load(other, b_scales + column + v * Isa::lanes);
        Isa::scale(sums[row][v], other);
      }
      if (start != nullptr) {
        Isa::load(other, start + at);
        Isa::add(sums[row][v], other);
      }
      Isa::store(out + at, sums[row][v]);
    }
  }
}

/// Writes the columns rounded up to half a tile. The sums take three quarters of the registers.
template <class Isa>
void multiply_strip(const Strip& strip) {
  constexpr Index width = Isa::tile_vectors * Isa::lanes;
  constexpr int rows = Isa::registers * 3 / 4 / Isa::tile_vectors;
  Isa::run([&] {
    Index column = 0;
    for (; column + width / 2 < strip.columns; column += width) {
      for (Index top = 0; top < (rows < tile_rows ? strip.rows : 1); top += rows)
        multiply_tile<Isa, rows, Isa::tile_vectors>(strip, top, column);
    }
    if (column < strip.columns)
      multiply_tile<Isa, tile_rows, Isa::tile_vectors / 2>(strip, 0, column);
  });
}

}  // namespace hyperexpert::detail::cpu
