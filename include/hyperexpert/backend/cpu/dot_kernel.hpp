#pragma once

// Dot products of four rows of weights with some rows of x. Vectors run along k in both, so nothing
// is transposed and no lane is idle, however few the rows. That costs a sum over the lanes for each
// result, which the micro-kernel avoids.

#include "hyperexpert/backend/cpu/micro_kernel.hpp"
#include "hyperexpert/core/math.hpp"

namespace hyperexpert::detail::cpu {

inline constexpr int dot_columns = 4;

/// Asks for the next weights a few lines at a time. All at once, they would stall the core.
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

/// Rows of words, and in fixed point a scale for each.
template <class A>
struct WordRows {
  const A* data;
  Index stride;
  const float* scales = nullptr;
};

/// out[i, j] += x[picks[i]] · weights[j], for i < count and j < columns ≤ dot_columns.
template <class A>
struct Dots {
  WordRows<A> x;
  const Index* picks;  // optional
  Index count;
  WordRows<A> weights;
  Index columns;
  Index words;  // in whole vectors
  A* out;
  Index out_stride;
  Lookahead ahead;
};

template <class Isa, class A>
HX_INLINE void lane_totals(typename Isa::Vector (&sums)[dot_columns], A* out) {
  if constexpr (Isa::word == Word::fixed_pair) {
    HX_UNROLL
    for (auto& sum : sums) Isa::to_floats(sum);
  }
  if constexpr (requires { &Isa::totals; }) {
    Isa::totals(sums, out);
  } else {
    for (int j = 0; j < dot_columns; ++j) out[j] = Isa::total(sums[j]);
  }
}

/// dots[i][j] = x[i] · weights[j]
template <class Isa, int Rows, class A>
HX_INLINE void dot_tile(const A* const (&x)[Rows], const A* const (&weights)[dot_columns],
                        Index words, Lookahead& ahead, A (&dots)[Rows][dot_columns]) {
  typename Isa::Vector sums[dot_columns][Rows];
  HX_UNROLL
  for (int i = 0; i < Rows * dot_columns; ++i) Isa::broadcast(sums[i / Rows][i % Rows], 0.0F);
  // A line of each row for every eight steps is about what memory can give.
  for (Index first = 0; first < words; first += 8 * Isa::lanes) {
    ahead.fetch(1);
    const Index end = smaller(words, first + 8 * Isa::lanes);
    for (Index k = first; k < end; k += Isa::lanes) {
      TileOperand<Isa, Rows, A> inputs;
      HX_UNROLL
      for (int i = 0; i < Rows; ++i) inputs.set(i, x[i] + k);
      HX_UNROLL
      for (int j = 0; j < dot_columns; ++j) {
        typename Isa::Vector weight;
        Isa::load(weight, weights[j] + k);
        inputs.multiply_add(sums[j], weight);
      }
    }
  }
  HX_UNROLL
  for (int i = 0; i < Rows; ++i) {
    typename Isa::Vector row[dot_columns];
    HX_UNROLL
    for (int j = 0; j < dot_columns; ++j) row[j] = sums[j][i];
    lane_totals<Isa>(row, dots[i]);
  }
}

/// A tile that passes the last row or column repeats it.
template <class Isa, class A>
void multiply_dots(const Dots<A>& job) {
  Isa::run([&] {
    constexpr int rows = Isa::registers == 16 ? 3 : 4;
    constexpr bool fixed = Isa::word == Word::fixed_pair;
    const Dots<A> own = job;
    Lookahead ahead = own.ahead;
    const A* weights[dot_columns];
    A weight_scales[dot_columns];
    for (Index j = 0; j < dot_columns; ++j) {
      const Index row = smaller(j, own.columns - 1);
      weights[j] = own.weights.data + row * own.weights.stride;
      weight_scales[j] = fixed ? own.weights.scales[row] : 1;
    }
    const auto picked = [&](Index i) { return own.picks != nullptr ? own.picks[i] : i; };
    for (Index top = 0; top < own.count; top += rows) {
      const A* x[rows];
      HX_UNROLL
      for (int i = 0; i < rows; ++i)
        x[i] = own.x.data + picked(smaller(top + i, own.count - 1)) * own.x.stride;
      A dots[rows][dot_columns];
      dot_tile<Isa>(x, weights, own.words, ahead, dots);
      for (Index i = 0; i < smaller(rows, own.count - top); ++i) {
        A* out = own.out + (top + i) * own.out_stride;
        const A scale = fixed ? own.x.scales[picked(top + i)] : 1;
        if (own.columns == dot_columns) {
          HX_INDEPENDENT
          for (Index j = 0; j < dot_columns; ++j) out[j] += dots[i][j] * scale * weight_scales[j];
        } else {
          for (Index j = 0; j < own.columns; ++j) out[j] += dots[i][j] * scale * weight_scales[j];
        }
      }
    }
  });
}

}  // namespace hyperexpert::detail::cpu
