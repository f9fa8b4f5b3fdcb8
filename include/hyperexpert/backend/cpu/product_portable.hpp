#pragma once

// The product on any CPU, and in double, over panels copied to Wide<T>. Eigen multiplies doubles.
// Floats take the micro-kernel on plain vectors: Eigen's product would add a third to the time that
// every program takes to compile, for CPUs that few have.

#include <algorithm>
#include <concepts>

#include "hyperexpert/backend/cpu/eigen.hpp"
#include "hyperexpert/backend/cpu/micro_kernel.hpp"
#include "hyperexpert/backend/cpu/product_parts.hpp"

namespace hyperexpert::detail::cpu {

template <class T>
HX_OUTLINE void copy_panel(const Factor<T>& source, Index rows, Index columns, Wide<T>* to,
                           Index stride) {
  if (source.int8) {
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; ++column)
        to[row * stride + column] = place_of(source, row, column)[0];
    }
  } else if (source.transposed) {
    constexpr Index band = 16;  // a cache line of the copy at a time
    for (Index first = 0; first < columns; first += band) {
      for (Index row = 0; row < rows; ++row) {
        for (Index column = first; column < smaller(first + band, columns); ++column) {
          to[row * stride + column] = widen(source.data[column * source.stride + row]);
        }
      }
    }
  } else {
    for (Index row = 0; row < rows; ++row) {
      const T* line = source.data + row * source.stride;
      Wide<T>* copy = to + row * stride;
      Team::for_each(columns, [=](Index i) { copy[i] = widen(line[i]); });
    }
  }
}

/// One thread's scratch, for sums [m, n] += a [m, k] · b [k, n].
template <class A>
struct PortablePanels {
  static constexpr Index side = 480;  // whole tiles, and the stride of the sums
  static constexpr Index depth = 256;

  A* sums = product_scratch<A, side*(side + 2 * depth)>();
  A* a = sums + side * side;
  A* b = a + side * depth;

  /// With one layout for both factors, one Eigen product is compiled, not four.
  void add_product(const Factor<A>& source, Index m, Index n, Index k) const
    requires std::same_as<A, double>
  {
    using Matrix = Eigen::Matrix<A, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
    using Panel = Eigen::Map<Matrix, Eigen::Unaligned, Eigen::OuterStride<>>;
    copy_panel(source, k, n, b, n);
    Panel(sums, m, n, side).noalias() += Panel(a, m, k, k) * Panel(b, k, n, n);
  }

  template <class T>
  void add_product(const Factor<T>& source, Index m, Index n, Index k) const {
    constexpr Index width = Index{Plain<A>::tile_vectors} * Plain<A>::lanes;
    for (Index column = 0; column < n; column += width)
      copy_panel(from(source, 0, column), k, smaller(width, n - column), b + column * k, width);
    for (Index row = 0; row < m; row += tile_rows) {
      Strip strip{{}, b, k, n, sums + row * side, sums + row * side, side};
      for (Index i = 0; i < tile_rows; ++i) strip.a[i] = a + smaller(row + i, m - 1) * k;
      multiply_strip<Plain<A>>(strip);
    }
  }
};

template <class T, class Out>
void portable_product(const Product<T, Out>& whole) {
  const PortablePanels<Wide<T>> panels;
  constexpr Index side = decltype(panels)::side;
  constexpr Index depth = decltype(panels)::depth;
  for (Index row = 0; row < whole.m; row += side) {
    for (Index column = 0; column < whole.wanted_columns(row + side); column += side) {
      const Product<T, Out> p = block_of(whole, row, side, column, side);
      for (Index i = 0; i < p.m; ++i) std::fill_n(panels.sums + i * side, p.n, Wide<T>{0});
      for (Index k = 0; k < p.k; k += depth) {
        const Index count = smaller(depth, p.k - k);
        copy_panel(from(p.a, 0, k), p.m, count, panels.a, count);
        panels.add_product(from(p.b, k, 0), p.m, p.n, count);
      }
      finish(p, panels.sums, side);
    }
  }
}

}  // namespace hyperexpert::detail::cpu
