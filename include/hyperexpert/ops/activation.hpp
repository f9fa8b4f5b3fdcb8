#pragma once

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert {
namespace detail {

template <class Activation, class T>
struct Activate {
  T* y;
  const T* x;

  HX_KERNEL void operator()(Index i) const {
    y[i] = static_cast<T>(activate<Activation>(widen(x[i])));
  }
};

template <class Activation, class T>
struct ActivateBackward {
  Sink<T> dx;
  const T* dy;
  const T* x;

  HX_KERNEL void operator()(Index i) const {
    dx.put(i, widen(dy[i]) * activation_slope<Activation>(widen(x[i])));
  }
};

template <class Activation, class B, class T>
Variable<B, T> activation(Recorder<B>& tape, const char* op, const Variable<B, T>& x) {
  const auto y = output<T>(tape, x.shape(), x);
  for_each_element<B>(x.size(), Activate<Activation, T>{y.mutable_data(), x.data()});
  tape.record(op, y, [=](const T* dy) {
    for_each_element<B>(x.size(), ActivateBackward<Activation, T>{x.grad_sink(), dy, x.data()});
  });
  return y;
}

}  // namespace detail

/// y = x Φ(x): PyTorch's default GELU
template <class B, Operand X>
auto gelu(Recorder<B>& tape, const X& x) {
  return detail::activation<detail::ErfGelu>(tape, "gelu", tape.use(x));
}

/// y = ½ x (1 + tanh(√(2/π) (x + 0.044715 x³)))
template <class B, Operand X>
auto gelu_tanh(Recorder<B>& tape, const X& x) {
  return detail::activation<detail::TanhGelu>(tape, "gelu_tanh", tape.use(x));
}

/// y = x σ(x)
template <class B, Operand X>
auto silu(Recorder<B>& tape, const X& x) {
  return detail::activation<detail::Silu>(tape, "silu", tape.use(x));
}

}  // namespace hyperexpert
