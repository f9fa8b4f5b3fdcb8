#pragma once

// The product for a few rows, as in decoding. Reading b is the whole cost, so b is read once, where
// it lies, in several streams: one alone leaves memory idle. Each stream has its own long run of
// rows, so that the prefetcher does not start over at every row.

#include <algorithm>
#include <concepts>

#include "hyperexpert/backend/cpu/product_parts.hpp"

namespace hyperexpert::detail::cpu {

inline constexpr Index streaming_rows = 4;
inline constexpr int streams = 4;

/// Widening bfloat16 takes so many instructions that the core does not reach far enough ahead by
/// itself.
struct ReadAhead {
  template <class T>
  HX_INLINE void operator()(const T* at) const {
    if constexpr (std::same_as<T, bfloat16>) prefetch_past<CacheLevel::l1>(at, 1024);
  }
};

/// sums[s · step] += a · b[s] for `Count` rows of b.
template <class Isa, int Count, class T, class Ahead = ReadAhead>
HX_INLINE void add_dots(const T* a, const T* b, Index stride, Index size, Wide<T>* sums, Index step,
                        Ahead read_ahead = {}) {
  typename Isa::Vector even[Count] = {};
  typename Isa::Vector odd[Count] = {};
  Index i = 0;
  for (; i + 2 * Isa::lanes <= size; i += 2 * Isa::lanes) {
    typename Isa::Vector a_even, a_odd, b_part;
    Isa::load(a_even, a + i);
    Isa::load(a_odd, a + i + Isa::lanes);
    HX_UNROLL
    for (int s = 0; s < Count; ++s) {
      read_ahead(b + s * stride + i);
      Isa::load(b_part, b + s * stride + i);
      Isa::multiply_add(even[s], a_even, b_part);
      Isa::load(b_part, b + s * stride + i + Isa::lanes);
      Isa::multiply_add(odd[s], a_odd, b_part);
    }
  }
  HX_UNROLL
  for (int s = 0; s < Count; ++s) {
    Isa::add(even[s], odd[s]);
    sums[s * step] += Isa::total(even[s]);
  }
  for (; i < size; ++i) {
    for (int s = 0; s < Count; ++s) sums[s * step] += widen(a[i]) * widen(b[s * stride + i]);
  }
}

/// sums += Σ a[s · step] · b[s] over `Count` rows of b.
template <class Isa, int Count, class S, class T, class Ahead = ReadAhead>
HX_INLINE void add_scaled_rows(const S* a, Index step, const T* b, Index stride, Index size,
                               Wide<T>* sums, Ahead read_ahead = {}) {
  typename Isa::Vector weights[Count];
  HX_UNROLL
  for (int s = 0; s < Count; ++s) Isa::broadcast(weights[s], widen(a[s * step]));
  Index i = 0;
  for (; i + Isa::lanes <= size; i += Isa::lanes) {
    typename Isa::Vector sum, b_part;
    Isa::load(sum, sums + i);
    HX_UNROLL
    for (int s = 0; s < Count; ++s) {
      read_ahead(b + s * stride + i);
      Isa::load(b_part, b + s * stride + i);
      Isa::multiply_add(sum, weights[s], b_part);
    }
    Isa::store(sums + i, sum);
  }
  for (; i < size; ++i) {
    for (int s = 0; s < Count; ++s) sums[i] += widen(a[s * step]) * widen(b[s * stride + i]);
  }
}

/// Adds to the sums [m, n] what `Count` stored rows of b, `step` apart, contribute.
template <class Isa, int Count, class T, class Out>
HX_INLINE void stream_rows(const Product<T, Out>& p, Index first, Index step, Wide<T>* sums) {
  const T* b = p.b.data + first * p.b.stride;
  for (Index row = 0; row < p.m; ++row) {
    const T* a = p.a.data + row * p.a.stride;
    if (p.b.transposed) {
      add_dots<Isa, Count>(a, b, step * p.b.stride, p.k, sums + row * p.n + first, step);
    } else {
      add_scaled_rows<Isa, Count>(a + first, step, b, step * p.b.stride, p.n, sums + row * p.n);
    }
  }
}

/// For m ≤ streaming_rows, with a not transposed.
template <class Isa, class T, class Out>
void streaming_product(const Product<T, Out>& whole) {
  constexpr Index columns = 16384;
  auto* sums = product_scratch<Wide<T>, streaming_rows * columns>();
  for (Index column = 0; column < whole.n; column += columns) {
    const Product<T, Out> p = block_of(whole, 0, whole.m, column, columns);
    std::fill_n(sums, p.m * p.n, Wide<T>{0});
    Isa::run([&] {
      const Index stored_rows = p.b.transposed ? p.n : p.k;
      const Index run = stored_rows / streams;
      for (Index i = 0; i < run; ++i) stream_rows<Isa, streams>(p, i, run, sums);
      for (Index i = streams * run; i < stored_rows; ++i) stream_rows<Isa, 1>(p, i, 0, sums);
    });
    finish(p, sums, p.n);
  }
}

}  // namespace hyperexpert::detail::cpu
