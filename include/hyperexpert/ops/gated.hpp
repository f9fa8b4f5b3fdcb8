#pragma once

// The hidden layer of a gated MLP, in one pass each way.

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert::detail {

struct Relu {
  template <class A>
  HX_KERNEL static Gate<A> gate(A x) {
    return {select(x > 0, A{1}, A{0}), 0};
  }
};

/// A rule's two factors, each with its slope.
template <class A>
struct Factors {
  Gate<A> gate;
  Gate<A> up;
};

/// activation(gate) · up
template <class Activation>
struct GatedBy {
  template <class A>
  HX_KERNEL static Factors<A> factors(A gate, A up) {
    const Gate<A> open = Activation::gate(gate);
    return {{gate * open.value, open.value + gate * open.slope}, {up, 1}};
  }
};

/// gpt-oss's g σ(1.702 g) · (u + 1), with g = min(gate, 7) and u = up within ±7.
struct ClampedSilu {
  template <class A>
  HX_KERNEL static Factors<A> factors(A gate, A up) {
    constexpr A limit = 7;
    constexpr auto sharpness = static_cast<A>(1.702);
    const A g = select(gate > limit, limit, gate);
    const A s = sigmoid(sharpness * g);
    return {{g * s, select(gate > limit, A{0}, s + sharpness * g * s * (1 - s))},
            {clamp(up, -limit, limit) + 1, select(up * up > limit * limit, A{0}, A{1})}};
  }
};

template <class Rule, class T>
struct GatedForward {
  const T* gate;
  const T* up;
  T* y;

  HX_KERNEL void operator()(Index i) const {
    const auto factors = Rule::factors(widen(gate[i]), widen(up[i]));
    y[i] = static_cast<T>(factors.gate.value * factors.up.value);
  }
};

template <class Rule, class T>
struct GatedBackward {
  const T* gate;
  const T* up;
  const T* dy;
  Sink<T> d_gate;
  Sink<T> d_up;

  HX_KERNEL void operator()(Index i) const {
    const auto factors = Rule::factors(widen(gate[i]), widen(up[i]));
    d_gate.put(i, widen(dy[i]) * factors.gate.slope * factors.up.value);
    d_up.put(i, widen(dy[i]) * factors.gate.value * factors.up.slope);
  }
};

/// For two distinct variables of one shape.
template <class Rule, class B, class T>
Variable<B, T> gated(Recorder<B>& tape, const Variable<B, T>& gate, const Variable<B, T>& up) {
  const auto y = output<T>(tape, up.shape(), gate, up);
  for_each_element<B>(y.size(), GatedForward<Rule, T>{gate.data(), up.data(), y.mutable_data()});
  tape.record("gated", y, [=, &tape](const T* dy) {
    const auto sink = [&](const Variable<B, T>& x) {
      return x.needs_grad() ? x.grad_sink() : Sink<T>{workspace<T>(tape, x.size())};
    };
    for_each_element<B>(y.size(),
                        GatedBackward<Rule, T>{gate.data(), up.data(), dy, sink(gate), sink(up)});
  });
  return y;
}

}  // namespace hyperexpert::detail
