#pragma once

// What the product kernels share: cutting a product into blocks, and writing finished sums.

#include "hyperexpert/backend/cpu/eigen_cpu.hpp"
#include "hyperexpert/backend/cpu/isa.hpp"
#include "hyperexpert/backend/cpu/team.hpp"
#include "hyperexpert/core/kernels/primitives.hpp"

namespace hyperexpert::detail::cpu {

/// All kernels share one buffer, so that a step which is the first to need one of them, as when an
/// expert gets few tokens, allocates nothing. Pages that are not touched cost nothing.
template <class A, Index Count>
A* product_scratch() {
  constexpr Index bytes = Index{9} << 20;
  static_assert(Count * Index{sizeof(A)} <= bytes);
  return reinterpret_cast<A*>(thread_scratch<Factor<void>, std::byte>(bytes));
}

/// The factor from (row, column) on, counted as the product reads it.
template <class T>
Factor<T> from(const Factor<T>& factor, Index row, Index column) {
  const Index offset =
      factor.transposed ? column * factor.stride + row : row * factor.stride + column;
  return {factor.data + offset, factor.stride, factor.transposed};
}

/// The product that gives c's block from (row, column) on, cut off at c's edges.
template <class T, class Out>
Product<T, Out> block_of(Product<T, Out> p, Index row, Index rows, Index column, Index columns) {
  p.m = smaller(rows, p.m - row);
  p.n = smaller(columns, p.n - column);
  p.a = from(p.a, row, 0);
  p.b = from(p.b, 0, column);
  p.c += row * p.c_stride + column;
  if (p.addend != nullptr) p.addend += row * p.c_stride + column;
  if (p.bias != nullptr) p.bias += column;
  p.reach += row - column;
  return p;
}

/// The size of equal blocks, each a multiple of `step` and at most `limit`, that cover `size`.
inline Index even_blocks(Index size, Index limit, Index step) {
  return round_up(ceil_div(size, ceil_div(size, limit)), step);
}

/// c = sums + bias + addend. It uses the sums as scratch.
template <class T, class Out>
void finish(const Product<T, Out>& p, Wide<T>* sums, Index stride) {
  vectorised([&] {
    for (Index row = 0; row < p.m; ++row) {
      Wide<T>* sum = sums + row * stride;
      if (const T* bias = p.bias) Team::for_each(p.n, [=](Index i) { sum[i] += widen(bias[i]); });
      if (p.addend != nullptr) {
        const Out* addend = p.addend + row * p.c_stride;
        Team::for_each(p.n, [=](Index i) { sum[i] += widen(addend[i]); });
      }
      Out* c = p.c + row * p.c_stride;
      Team::for_each(p.n, [=](Index i) { c[i] = static_cast<Out>(sum[i]); });
    }
  });
}

}  // namespace hyperexpert::detail::cpu
