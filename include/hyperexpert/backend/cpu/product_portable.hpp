#pragma once

// The product on any CPU, and in double: Eigen, over panels copied to Wide<T>. Eigen would round
// bfloat16 sums at every step, and one layout means that one Eigen product is compiled, not four.

#include "hyperexpert/backend/cpu/eigen.hpp"
#include "hyperexpert/backend/cpu/product_parts.hpp"

namespace hyperexpert::detail::cpu {

template <class A>
using Panel = Eigen::Map<Eigen::Matrix<A, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;

template <class T>
Panel<Wide<T>> copy_panel(const Factor<T>& source, Index rows, Index columns, Wide<T>* to) {
  if (source.transposed) {
    constexpr Index band = 16;  // a cache line of the copy at a time
    for (Index first = 0; first < columns; first += band) {
      for (Index row = 0; row < rows; ++row) {
        for (Index column = first; column < smaller(first + band, columns); ++column) {
          to[row * columns + column] = widen(source.data[column * source.stride + row]);
        }
      }
    }
  } else {
    for (Index row = 0; row < rows; ++row) {
      const T* line = source.data + row * source.stride;
      Wide<T>* copy = to + row * columns;
      Team::for_each(columns, [=](Index i) { copy[i] = widen(line[i]); });
    }
  }
  return {to, rows, columns};
}

template <class T, class Out>
void portable_product(const Product<T, Out>& whole) {
  using A = Wide<T>;
  constexpr Index side = 512;
  constexpr Index depth = 256;
  A* sums = product_scratch<A, side*(side + 2 * depth)>();
  A* a_panel = sums + side * side;
  A* b_panel = a_panel + side * depth;

  for (Index row = 0; row < whole.m; row += side) {
    for (Index column = 0; column < whole.n; column += side) {
      const Product<T, Out> p = block_of(whole, row, side, column, side);
      Panel<A> c(sums, p.m, p.n);
      c.setZero();
      for (Index k = 0; k < p.k; k += depth) {
        const Index count = smaller(depth, p.k - k);
        c.noalias() += copy_panel(from(p.a, 0, k), p.m, count, a_panel) *
                       copy_panel(from(p.b, k, 0), count, p.n, b_panel);
      }
      finish(p, sums, p.n);
    }
  }
}

}  // namespace hyperexpert::detail::cpu
