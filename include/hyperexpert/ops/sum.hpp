#pragma once

#include "hyperexpert/ops/reduce.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
struct Spread {
  Sink<T> dx;
  const Wide<T>* dy;
  Wide<T> scale;

  HX_KERNEL void operator()(Index i) const { dx.put(i, scale * *dy); }
};

template <class B, class T>
auto scaled_sum(Recorder<B>& tape, const char* op, const Variable<B, T>& x, double scale) {
  using A = Wide<T>;
  const auto y = output<A>(tape, {}, x);
  sum_elements(tape, x.size(), Read<T>{x.data()}, scale, y.mutable_data());
  tape.record(op, y, [=](const A* dy) {
    for_each_element<B>(x.size(), Spread<T>{x.grad_sink(), dy, static_cast<A>(scale)});
  });
  return y;
}

template <class T>
struct SumRow {
  T* out;
  Read<T> x;
  Wide<T> factor;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Wide<T> sum = team.sum(x.width, [&](Index i) { return x(row, i); });
    team.once([&] { out[row] = static_cast<T>(factor * sum); });
  }
};

/// dx[outer, length, inner] = factor · dy[outer, inner]
template <class T>
struct SpreadOverAxis {
  Sink<T> dx;
  ScaledTerm<T> dy;
  Index length;

  HX_KERNEL void operator()(Index row, Index i) const {
    dx.put(row * dy.values.width + i, dy(row / length, i));
  }
};

template <class B, class T>
Variable<B, T> sum_over(Recorder<B>& tape, const char* op, const Variable<B, T>& x, Index axis,
                        bool averages) {
  const Index rank = x.shape().rank();
  require(axis >= -rank && axis < rank, op, ": the input of shape ", x.shape(), " has no axis ",
          axis);
  if (axis < 0) axis += rank;
  Shape rest{};
  Index outer = 1;
  Index inner = 1;
  for (Index i = 0; i < rank; ++i) {
    if (i == axis) continue;
    rest = rest.appended(x.shape()[i]);
    (i < axis ? outer : inner) *= x.shape()[i];
  }
  const Index length = x.shape()[axis];
  require(!averages || length > 0, op, ": axis ", axis, " of shape ", x.shape(), " is empty");
  const Wide<T> factor = averages ? 1 / static_cast<Wide<T>>(length) : 1;

  const auto y = output<T>(tape, rest, x);
  if (inner == 1) {
    for_each_row<B>(outer, length, SumRow<T>{y.mutable_data(), {x.data(), length}, factor});
  } else {
    const ScaledTerm<T> term{{x.data(), inner}, factor};
    SumBands<ScaledTerm<T>, T>{term, outer * length, inner, length, {y.mutable_data()}}
        .template launch<B>(outer);
  }
  tape.record(op, y, [=](const T* dy) {
    for_each_cell<B>(outer * length, inner,
                     SpreadOverAxis<T>{x.grad_sink(), {{dy, inner}, factor}, length});
  });
  return y;
}

}  // namespace detail

/// Σ x over all elements, as a Wide<T> of rank 0.
template <class B, Operand X>
auto sum(Recorder<B>& tape, const X& x) {
  return detail::scaled_sum(tape, "sum", tape.use(x), 1);
}

/// The mean of all elements, as a Wide<T> of rank 0.
template <class B, Operand X>
auto mean(Recorder<B>& tape, const X& x) {
  require(x.size() > 0, "mean: the input of shape ", x.shape(), " is empty");
  return detail::scaled_sum(tape, "mean", tape.use(x), 1 / static_cast<double>(x.size()));
}

/// Σ x over one axis, which the result lacks. −1 is the last. It keeps x's type.
template <class B, Operand X>
auto sum(Recorder<B>& tape, const X& x, Index axis) {
  return detail::sum_over(tape, "sum", tape.use(x), axis, false);
}

template <class B, Operand X>
auto mean(Recorder<B>& tape, const X& x, Index axis) {
  return detail::sum_over(tape, "mean", tape.use(x), axis, true);
}

}  // namespace hyperexpert
