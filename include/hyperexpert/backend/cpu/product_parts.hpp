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
