#pragma once

// Sums over many teams, for ops. Each goes in two stages of a fixed order, so it repeats bit for
// bit.

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/core/kernels/launch.hpp"

namespace hyperexpert {
namespace detail {

/// The first stage of a total: a sum for each chunk.
struct Partials {
  const double* sums;
  Index count;

  template <class Team>
  HX_KERNEL double total(Team team) const {
    return team.sum(count, [&](Index i) { return sums[i]; });
  }
};

template <class Term>
struct SumChunks {
  Term term;
  Index size;
  Index chunk;
  double* sums;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index piece) const {
    const Index first = piece * chunk;
    const auto sum =
        team.sum(smaller(chunk, size - first), [&](Index i) { return term(first + i); });
    team.once([&] { sums[piece] = sum; });
  }
};

template <class B, class Term>
Partials partial_sums(Recorder<B>& tape, Index size, const Term& term) {
  const Index count = ceil_div(size, B::chunk);
  auto* sums = workspace<double>(tape, count);
  for_each_row<B>(count, B::chunk, SumChunks<Term>{term, size, B::chunk, sums});
  return {sums, count};
}

template <class A>
struct ScaledTotal {
  Partials partials;
  double scale;
  A* out;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index /*row*/) const {
    const double total = partials.total(team);
    team.once([&] { *out = static_cast<A>(scale * total); });
  }
};

/// Sums bands of rows, a strip of columns to a team, into out[band, column].
template <class Term, class T>
struct SumBands {
  static constexpr Index strip = 256;

  Term term;
  Index rows;
  Index width;
  Index band_rows;
  Sink<T> out;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index piece) const {
    const Index band = piece / ceil_div(width, strip);
    const Index top = band * band_rows;
    const Index left = piece % ceil_div(width, strip) * strip;
    team.column_sums(
        smaller(band_rows, rows - top), smaller(strip, width - left),
        [&](Index row, Index i) { return term(top + row, left + i); },
        [&](Index i, Wide<T> sum) { out.put(band * width + left + i, sum); });
  }

  template <class B>
  void launch(Index bands) const {
    for_each_row<B>(bands * ceil_div(width, strip), band_rows * smaller(strip, width), *this);
  }
};

/// A term that is an array's element, by one index or by row and column.
template <class T>
struct Read {
  const T* data;
  Index width = 0;

  HX_KERNEL Wide<T> operator()(Index i) const { return widen(data[i]); }
  HX_KERNEL Wide<T> operator()(Index row, Index i) const { return widen(data[row * width + i]); }
};

template <class T>
struct ScaledTerm {
  Read<T> values;
  Wide<T> factor;
  HX_KERNEL Wide<T> operator()(Index row, Index i) const { return factor * values(row, i); }
};

}  // namespace detail

/// *out = scale · Σ term(i) over i < size. The term is a kernel body that returns a number.
template <class B, class Term, class A>
void sum_elements(Recorder<B>& tape, Index size, const Term& term, double scale, A* out) {
  const detail::Partials partials = detail::partial_sums(tape, size, term);
  for_each_row<B>(1, partials.count, detail::ScaledTotal<A>{partials, scale, out});
}

/// out[i] = Σ term(row, i) over the rows: the gradient of whatever was broadcast over them.
template <class B, class Term, class T>
void sum_columns(Recorder<B>& tape, Index rows, Index width, const Term& term, Sink<T> out) {
  using A = Wide<T>;
  constexpr Index band_rows = 64;
  const Index bands = detail::ceil_div(rows, band_rows);
  if (bands <= 1) {
    return detail::SumBands<Term, T>{term, rows, width, rows, out}.template launch<B>(1);
  }
  A* partial = workspace<A>(tape, bands * width);
  detail::SumBands<Term, A>{term, rows, width, band_rows, {partial}}.template launch<B>(bands);
  detail::SumBands<detail::Read<A>, T>{{partial, width}, bands, width, bands, out}
      .template launch<B>(1);
}

}  // namespace hyperexpert
