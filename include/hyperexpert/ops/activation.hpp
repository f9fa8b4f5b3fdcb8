#pragma once

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/core/kernels/array_loops.hpp"

namespace hyperexpert {
namespace detail {

/// x · g(x), for a gate of core/math.hpp.
template <class Activation>
struct TimesGate {
  template <class A>
  HX_KERNEL static A value(A x) {
    return activate<Activation>(x);
  }
  template <class A>
  HX_KERNEL static A slope(A x) {
    return activation_slope<Activation>(x);
  }
};

struct Sigmoid {
  template <class A>
  HX_KERNEL static A value(A x) {
    return sigmoid(x);
  }
  template <class A>
  HX_KERNEL static A slope(A x) {
    return sigmoid(x) * sigmoid(-x);
  }
};

struct Tanh {
  template <class A>
  HX_KERNEL static A value(A x) {
    return hyperbolic_tangent(x);
  }
  template <class A>
  HX_KERNEL static A slope(A x) {
    return 4 * Sigmoid::slope(2 * x);
  }
};

struct PositivePart {
  template <class A>
  HX_KERNEL static A value(A x) {
    return select(x < 0, A{0}, x);
  }
  template <class A>
  HX_KERNEL static A slope(A x) {
    return select(x > 0, A{1}, A{0});
  }
};

template <class Function, class T>
struct Pointwise {
  T* y;
  const T* x;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index first, Index count) const {
    const auto value = [](Wide<T> in) { return Function::value(in); };
    map_arrays(team, count, Assign<T>{y + first}, value, x + first);
  }
};

template <class Function, class T>
struct PointwiseBackward {
  Sink<T> dx;
  const T* dy;
  const T* x;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index first, Index count) const {
    const auto chain = [](Wide<T> out, Wide<T> in) { return out * Function::slope(in); };
    map_arrays(team, count, Sink<T>{dx.data + first, dx.accumulate}, chain, dy + first, x + first);
  }
};

template <class Activation, class T>
using Activate = Pointwise<TimesGate<Activation>, T>;
template <class Activation, class T>
using ActivateBackward = PointwiseBackward<TimesGate<Activation>, T>;

template <class Function, class B, class T>
Variable<B, T> pointwise(Recorder<B>& tape, const char* op, const Variable<B, T>& x) {
  const auto y = output<T>(tape, x.shape(), x);
  for_each_run<B>(x.size(), Pointwise<Function, T>{y.mutable_data(), x.data()});
  tape.record(op, y, [=](const T* dy) {
    for_each_run<B>(x.size(), PointwiseBackward<Function, T>{x.grad_sink(), dy, x.data()});
  });
  return y;
}

template <class Activation, class B, class T>
Variable<B, T> activation(Recorder<B>& tape, const char* op, const Variable<B, T>& x) {
  return pointwise<TimesGate<Activation>>(tape, op, x);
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

/// y = σ(x) = 1 / (1 + e⁻ˣ)
template <class B, Operand X>
auto sigmoid(Recorder<B>& tape, const X& x) {
  return detail::pointwise<detail::Sigmoid>(tape, "sigmoid", tape.use(x));
}

/// y = tanh x
template <class B, Operand X>
auto tanh(Recorder<B>& tape, const X& x) {
  return detail::pointwise<detail::Tanh>(tape, "tanh", tape.use(x));
}

/// y = max(x, 0), with a slope of 0 at 0
template <class B, Operand X>
auto relu(Recorder<B>& tape, const X& x) {
  return detail::pointwise<detail::PositivePart>(tape, "relu", tape.use(x));
}

}  // namespace hyperexpert
