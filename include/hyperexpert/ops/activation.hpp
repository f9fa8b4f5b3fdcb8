#pragma once

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/core/array_loops.hpp"

namespace hyperexpert {
namespace detail {

template <class Activation, class T>
struct Activate {
  T* y;
  const T* x;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index first, Index count) const {
    const auto value = [](Wide<T> in) { return activate<Activation>(in); };
    map_arrays(team, count, Assign<T>{y + first}, value, x + first);
  }
};

template <class Activation, class T>
struct ActivateBackward {
  Sink<T> dx;
  const T* dy;
  const T* x;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index first, Index count) const {
    const auto chain = [](Wide<T> out, Wide<T> in) {
      return out * activation_slope<Activation>(in);
    };
    map_arrays(team, count, Sink<T>{dx.data + first, dx.accumulate}, chain, dy + first, x + first);
  }
};

template <class Activation, class B, class T>
Variable<B, T> activation(Recorder<B>& tape, const char* op, const Variable<B, T>& x) {
  const auto y = output<T>(tape, x.shape(), x);
  for_each_run<B>(x.size(), Activate<Activation, T>{y.mutable_data(), x.data()});
  tape.record(op, y, [=](const T* dy) {
    for_each_run<B>(x.size(), ActivateBackward<Activation, T>{x.grad_sink(), dy, x.data()});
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
