#pragma once

#include <algorithm>

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert {
namespace detail {

/// From [outer, a, between, b, inner] to [outer, b, between, a, inner]. A row is all of a and
/// inner.
template <class T>
struct SwapAxes {
  Index a;
  Index between;
  Index b;
  Index inner;
  const T* in;
  Sink<T> out;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index stride = between * b * inner;  // of a, in the input
    const Index outer = row / (b * between);
    const T* from = in + outer * a * stride + (row % between * b + row / between % b) * inner;
    const Index to = row * a * inner;
    if (inner == 1)
      return team.for_each(a, [&](Index i) { out.put(to + i, widen(from[i * stride])); });
    for (Index j = 0; j < a; ++j)
      team.for_each(inner,
                    [&](Index i) { out.put(to + j * inner + i, widen(from[j * stride + i])); });
  }
};

/// `shape` is the input's, and first < second.
template <class B, class T>
void swap_axes(const Shape& shape, int first, int second, const T* in, Sink<T> out) {
  const SwapAxes<T> swap{shape[first],
                         size_between(shape, first + 1, second),
                         shape[second],
                         size_between(shape, second + 1, shape.rank()),
                         in,
                         out};
  for_each_row<B>(size_between(shape, 0, first) * swap.b * swap.between, swap.a * swap.inner, swap);
}

}  // namespace detail

/// A copy of x with two axes swapped, by default the last two.
template <class B, Operand X>
Variable<B, ScalarOf<X>> transpose(Recorder<B>& tape, const X& input, int axis = -2,
                                   int other_axis = -1) {
  using T = ScalarOf<X>;
  const auto x = tape.use(input);
  const Shape& shape = x.shape();
  const int one = detail::checked_axis("transpose", shape, axis);
  const int other = detail::checked_axis("transpose", shape, other_axis);
  if (one == other) return x;
  const int first = std::min(one, other);
  const int second = std::max(one, other);

  // Through a size of 1, so that no shape on the way is too large.
  const auto y = output<T>(
      tape, shape.with(first, 1).with(second, shape[first]).with(first, shape[second]), x);
  detail::swap_axes<B, T>(shape, first, second, x.data(), {y.mutable_data()});
  tape.record("transpose", y, [=](const T* dy) {
    detail::swap_axes<B, T>(y.shape(), first, second, dy, x.grad_sink());
  });
  return y;
}

}  // namespace hyperexpert
