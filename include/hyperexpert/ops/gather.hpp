#pragma once

#include <cstdint>

#include "hyperexpert/ops/ids.hpp"

namespace hyperexpert {
namespace detail {

/// Moves values between rows of `width` and the k places in each that the indices name. A bad index
/// is left out, since a GPU reports it later.
template <class T>
struct Places {
  Index k;
  Index width;
  const std::int32_t* indices;
  const T* in;
  Sink<T> out;

  HX_KERNEL bool has(Index place) const { return place >= 0 && place < width; }
};

template <class T>
struct GatherPlaces {
  Places<T> move;

  HX_KERNEL void operator()(Index row, Index slot) const {
    const Index place = move.indices[row * move.k + slot];
    move.out.put(row * move.k + slot,
                 move.has(place) ? widen(move.in[row * move.width + place]) : Wide<T>{0});
  }
};

template <class T>
struct ScatterPlaces {
  Places<T> move;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    team.for_each(move.width, [&](Index i) { move.out.put(row * move.width + i, 0); });
    team.once([&] {
      const Sink<T> adding{move.out.data + row * move.width, true};
      for (Index at = row * move.k; at < (row + 1) * move.k; ++at) {
        if (move.has(move.indices[at])) adding.put(move.indices[at], widen(move.in[at]));
      }
    });
  }
};

}  // namespace detail

/// y[..., j] = x[..., indices[..., j]]
template <class B, Operand X, Operand I>
auto gather(Recorder<B>& tape, const X& input, const I& indices) {
  using T = ScalarOf<X>;
  static_assert(std::same_as<ScalarOf<I>, std::int32_t>, "the indices must be std::int32_t");
  const auto x = tape.use(input);
  const auto at = tape.use(indices);
  const Index rows = x.shape().rows();
  const Index width = x.shape().width();
  const Index k = at.shape().width();
  require(x.shape().rank() > 0 && at.shape() == x.shape().with(-1, k),
          "gather: the input has shape ", x.shape(), " and the indices ", at.shape(),
          ", but they must be [..., width] and [..., k]");
  detail::check_ids("gather: index", at, width, false);

  const auto y = output<T>(tape, at.shape(), x);
  for_each_cell<B>(rows, k,
                   detail::GatherPlaces<T>{{k, width, at.data(), x.data(), {y.mutable_data()}}});
  tape.record("gather", y, [=](const T* dy) {
    for_each_row<B>(rows, width,
                    detail::ScatterPlaces<T>{{k, width, at.data(), dy, x.grad_sink()}});
  });
  return y;
}

/// Rows of `width` zeros, with x[..., j] added at indices[..., j].
template <class B, Operand X, Operand I>
auto scatter(Recorder<B>& tape, const X& input, const I& indices, Index width) {
  using T = ScalarOf<X>;
  static_assert(std::same_as<ScalarOf<I>, std::int32_t>, "the indices must be std::int32_t");
  const auto x = tape.use(input);
  const auto at = tape.use(indices);
  const Index rows = x.shape().rows();
  const Index k = x.shape().width();
  require(x.shape().rank() > 0 && at.shape() == x.shape(), "scatter: the input has shape ",
          x.shape(), " and the indices ", at.shape(), ", but both must be [..., k]");
  detail::require_positive("scatter", "width", width);
  detail::check_ids("scatter: index", at, width, false);

  const auto y = output<T>(tape, x.shape().with(-1, width), x);
  for_each_row<B>(rows, width,
                  detail::ScatterPlaces<T>{{k, width, at.data(), x.data(), {y.mutable_data()}}});
  tape.record("scatter", y, [=](const T* dy) {
    for_each_cell<B>(rows, k, detail::GatherPlaces<T>{{k, width, at.data(), dy, x.grad_sink()}});
  });
  return y;
}

}  // namespace hyperexpert
