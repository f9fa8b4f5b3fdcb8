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

}  // namespace hyperexpert
