#pragma once

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert {
namespace detail {

template <class A>
HX_KERNEL A capped(A x, A cap) {
  return cap * hyperbolic_tangent(x / cap);
}

/// From the capped value.
template <class A>
HX_KERNEL A capped_slope(A y, A cap) {
  return 1 - (y / cap) * (y / cap);
}

template <class T>
struct SoftCap {
  T* y;
  const T* x;
  Wide<T> cap;
  HX_KERNEL void operator()(Index i) const { y[i] = static_cast<T>(capped(widen(x[i]), cap)); }
};

template <class T>
struct SoftCapBackward {
  Sink<T> dx;
  const T* y;
  const T* dy;
  Wide<T> cap;
  HX_KERNEL void operator()(Index i) const {
    dx.put(i, widen(dy[i]) * capped_slope(widen(y[i]), cap));
  }
};

}  // namespace detail

/// y = cap · tanh(x / cap), as Gemma bounds its logits
template <class B, Operand X>
auto soft_cap(Recorder<B>& tape, const X& input, double cap) {
  using T = ScalarOf<X>;
  require(cap > 0 && std::isfinite(cap), "soft_cap: the cap must be finite and above 0, but is ",
          cap);
  const auto x = tape.use(input);
  const auto y = output<T>(tape, x.shape(), x);
  const auto bound = static_cast<Wide<T>>(cap);
  for_each_element<B>(x.size(), detail::SoftCap<T>{y.mutable_data(), x.data(), bound});
  tape.record("soft_cap", y, [=](const T* dy) {
    for_each_element<B>(x.size(), detail::SoftCapBackward<T>{x.grad_sink(), y.data(), dy, bound});
  });
  return y;
}

}  // namespace hyperexpert
