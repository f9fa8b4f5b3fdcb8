#pragma once

// A team's loops over whole arrays. Unlike those of core/kernels/launch.hpp they see the pointers,
// so a GPU lane can move a pack of 16 bytes. With one bfloat16 a lane, too few bytes are in flight
// to keep the memory busy. Arrays that are not whole, aligned packs go an element at a time.

#include <concepts>
#include <cstdint>

#include "hyperexpert/core/kernels/launch.hpp"

namespace hyperexpert::detail {

/// A Sink that never adds, and so never reads.
template <class T>
struct Assign {
  static constexpr bool accumulate = false;
  T* data;

  HX_KERNEL void put(Index i, Wide<T> value) const { data[i] = static_cast<T>(value); }
};

template <class T>
struct alignas(16) Pack {
  static constexpr Index size = 16 / sizeof(T);
  T at[size];
};

template <class T, class... Others>
HX_KERNEL bool are_packs(Index n, const T* first, const Others*... others) {
  const auto addresses =
      (reinterpret_cast<std::uintptr_t>(first) | ... | reinterpret_cast<std::uintptr_t>(others));
  return n % Pack<T>::size == 0 && addresses % sizeof(Pack<T>) == 0;
}

template <class T>
HX_KERNEL Pack<T> load_pack(const T* values, Index pack) {
  return reinterpret_cast<const Pack<T>*>(values)[pack];
}

/// The results for one pack, before they are rounded.
template <class T>
struct PackSums {
  Wide<T> at[Pack<T>::size] = {};

  template <class F, class... Packs>
  HX_KERNEL void add(const F& f, const Packs... packs) {
    for (Index k = 0; k < Pack<T>::size; ++k) at[k] += f(widen(packs.at[k])...);
  }

  template <class Out>
  HX_KERNEL void put(Out out, Index pack) const {
    Pack<T> whole = out.accumulate ? load_pack(out.data, pack) : Pack<T>{};
    for (Index k = 0; k < Pack<T>::size; ++k) Sink<T>{whole.at, out.accumulate}.put(k, at[k]);
    reinterpret_cast<Pack<T>*>(out.data)[pack] = whole;
  }
};

/// Σ a[i] b[i] for i < n.
template <class Team, class T>
HX_KERNEL Wide<T> dot_arrays(Team team, Index n, const T* a, const T* b) {
  if constexpr (Team::moves_packs) {
    if (are_packs(n, a, b)) {
      return team.sum(n / Pack<T>::size, [&](Index pack) {
        const Pack<T> left = load_pack(a, pack);
        const Pack<T> right = load_pack(b, pack);
        Wide<T> sum = 0;
        for (Index k = 0; k < Pack<T>::size; ++k) sum += widen(left.at[k]) * widen(right.at[k]);
        return sum;
      });
    }
  }
  return team.sum(n, [&](Index i) { return widen(a[i]) * widen(b[i]); });
}

/// out[i] = f(in[i]...) for i < n. `out` is a Sink or an Assign, and f works on wide values.
template <class Team, template <class> class Out, class T, class F, std::same_as<T>... In>
HX_KERNEL void map_arrays(Team team, Index n, Out<T> out, const F& f, const In*... in) {
  if constexpr (Team::moves_packs) {
    if (are_packs(n, out.data, in...)) {
      return team.for_each(n / Pack<T>::size, [&](Index pack) {
        PackSums<T> values;
        values.add(f, load_pack(in, pack)...);
        values.put(out, pack);
      });
    }
  }
  team.for_each(n, [&](Index i) { out.put(i, f(widen(in[i])...)); });
}

/// out[i] = Σ term(row)(in[row, i]...) over the rows of matrices [rows, n].
template <class Team, class T, class Term, std::same_as<T>... In>
HX_KERNEL void sum_array_rows(Team team, Index rows, Index n, Sink<T> out, const Term& term,
                              const In*... in) {
  if constexpr (Team::moves_packs) {
    if (are_packs(n, out.data, in...)) {
      return team.for_each(n / Pack<T>::size, [&](Index pack) {
        PackSums<T> sums;
        for (Index row = 0; row < rows; ++row)
          sums.add(term(row), load_pack(in + row * n, pack)...);
        sums.put(out, pack);
      });
    }
  }
  team.column_sums(
      rows, n, [&](Index row, Index i) { return term(row)(widen(in[row * n + i])...); },
      [&](Index i, Wide<T> sum) { out.put(i, sum); });
}

template <class Body, Index Chunk>
struct Runs {
  Body body;
  Index size;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index piece) const {
    body(team, piece * Chunk, smaller(Chunk, size - piece * Chunk));
  }
};

/// body(team, first, count) for runs of elements that cover `size`.
template <Backend B, class Body>
void for_each_run(Index size, const Body& body) {
  for_each_row<B>(ceil_div(size, B::chunk), smaller(size, B::chunk),
                  Runs<Body, B::chunk>{body, size});
}

}  // namespace hyperexpert::detail
