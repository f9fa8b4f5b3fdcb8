#pragma once

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
struct Scale {
  Sink<T> out;
  const T* in;
  Wide<T> factor;

  HX_KERNEL void operator()(Index i) const { out.put(i, factor * widen(in[i])); }
};

/// The backward rule of an input that reaches the output unchanged.
template <class B, class T>
void pass_gradient(const Variable<B, T>& input, const T* gradient) {
  if (const auto sink = input.grad_sink())
    for_each_element<B>(input.size(), Scale<T>{sink, gradient, 1});
}

}  // namespace detail

/// y = factor · x
template <class B, Operand X>
auto scale(Recorder<B>& tape, const X& input, double factor) {
  using T = ScalarOf<X>;
  const auto x = tape.use(input);
  const auto y = output<T>(tape, x.shape(), x);
  const auto by = static_cast<Wide<T>>(factor);
  for_each_element<B>(x.size(), detail::Scale<T>{{y.mutable_data()}, x.data(), by});
  tape.record("scale", y, [=](const T* dy) {
    for_each_element<B>(x.size(), detail::Scale<T>{x.grad_sink(), dy, by});
  });
  return y;
}

}  // namespace hyperexpert
