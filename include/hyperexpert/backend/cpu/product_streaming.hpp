#pragma once

// The product for a few rows, as in decoding. Reading b is the whole cost, so b is read once, where
// it lies, in several streams. Each stream has its own long run of
// rows, so that the prefetcher does not start over at every row.

#include <algorithm>
#include <numeric>
#include <type_traits>

#include "hyperexpert/backend/cpu/product_parts.hpp"
#include "hyperexpert/backend/cpu/streamed_rows.hpp"

namespace hyperexpert::detail::cpu {

inline constexpr Index streaming_rows = 4;

/// Adds to the sums [m, n] what all stored rows of b contribute. dotted(row) is a row of a, as
/// `add_dots` takes it with such a b. Each stream's run is a multiple of `unit` rows.
template <class Isa, class T, class Out, class Pointer, class Dotted>
void stream_rows(const Product<T, Out>& p, Pointer b, const Dotted& dotted, Index unit,
                 Wide<T>* sums) {
  Isa::run([&] {
    const auto add = [&](auto count, Index first, Index step) {
      constexpr int rows = decltype(count)::value;
      const Pointer from = b + first * p.b.stride;
      for (Index row = 0; row < p.m; ++row) {
        Wide<T>* out = sums + row * p.n;
        if (p.b.transposed) {
          add_dots<Isa, rows>(dotted(row), from, step * p.b.stride, p.k, out + first, step);
        } else {
          add_scaled_rows<Isa, rows>(p.a.data + row * p.a.stride + first, step, from,
                                     step * p.b.stride, p.n, out);
        }
      }
    };
    const Index stored_rows = p.b.transposed ? p.n : p.k;
    const Index run = stored_rows / streams / unit * unit;
    for (Index i = 0; i < run; ++i) add(std::integral_constant<int, streams>{}, i, run);
    for (Index i = streams * run; i < stored_rows; ++i) add(std::integral_constant<int, 1>{}, i, 0);
  });
}

/// For m ≤ streaming_rows, with a not transposed.
template <class Isa, class T, class Out>
void streaming_product(const Product<T, Out>& whole) {
  constexpr Index columns = 16384;
  auto* sums = product_scratch<Wide<T>, streaming_rows * columns>();
  for (Index column = 0; column < whole.n; column += columns) {
    const Product<T, Out> p = block_of(whole, 0, whole.m, column, columns);
    std::fill_n(sums, p.m * p.n, Wide<T>{0});
    if (!p.b.int8) {
      stream_rows<Isa>(
          p, p.b.data, [&](Index row) { return p.a.data + row * p.a.stride; }, 1, sums);
    } else if constexpr (ReadsInt8<Isa>) {
      const FixedRows<T> a(p.a.data, p.a.stride, p.b.transposed ? p.m : 0, p.k);
      stream_rows<Isa>(
          p, p.b.int8, [&](Index row) { return a[row]; },
          int8_group / std::gcd(p.b.stride, int8_group), sums);
    }
    finish(p, sums, p.n);
  }
}

}  // namespace hyperexpert::detail::cpu
