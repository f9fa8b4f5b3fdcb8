#pragma once

#include <cmath>

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/core/math.hpp"

namespace hyperexpert {
namespace detail {

/// A row's softmax, as two numbers. They stay apart because their sum, log Σ exp, would round away
/// the small one when the logits are large.
template <class A>
struct Softmax {
  A highest;
  A log_total;

  template <class Team, class T>
  HX_KERNEL static Softmax of(Team team, const T* logits, Index size) {
    const A top = team.max(size, [&](Index i) { return widen(logits[i]); });
    const A total = team.sum(size, [&](Index i) { return exponential(widen(logits[i]) - top); });
    return {top, static_cast<A>(::log(static_cast<double>(total)))};
  }

  HX_KERNEL A log_sum_exp() const { return highest + log_total; }
  HX_KERNEL A log_probability(A logit) const { return (logit - highest) - log_total; }
  HX_KERNEL A probability(A logit) const { return exponential(log_probability(logit)); }
};

template <class T>
struct SoftmaxForward {
  Index width;
  const T* x;
  T* y;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index at = row * width;
    const auto whole = Softmax<Wide<T>>::of(team, x + at, width);
    team.for_each(
        width, [&](Index i) { y[at + i] = static_cast<T>(whole.probability(widen(x[at + i]))); });
  }
};

/// dx = y ⊙ (dy − Σ y dy)
template <class T>
struct SoftmaxBackward {
  Index width;
  const T* y;
  const T* dy;
  Sink<T> dx;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index at = row * width;
    const auto dot = team.sum(width, [&](Index i) { return widen(y[at + i]) * widen(dy[at + i]); });
    team.for_each(width,
                  [&](Index i) { dx.put(at + i, widen(y[at + i]) * (widen(dy[at + i]) - dot)); });
  }
};

}  // namespace detail

/// y = eˣ / Σ eˣ, over the last dimension. A logit of −∞ gets 0.
template <class B, Operand X>
auto softmax(Recorder<B>& tape, const X& input) {
  using T = ScalarOf<X>;
  const auto x = tape.use(input);
  const Index rows = x.shape().rows();
  const Index width = x.shape().width();
  const auto y = output<T>(tape, x.shape(), x);
  for_each_row<B>(rows, width, detail::SoftmaxForward<T>{width, x.data(), y.mutable_data()});
  tape.record("softmax", y, [=](const T* dy) {
    for_each_row<B>(rows, width, detail::SoftmaxBackward<T>{width, y.data(), dy, x.grad_sink()});
  });
  return y;
}

}  // namespace hyperexpert
