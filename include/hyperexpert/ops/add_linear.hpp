#pragma once

#include "hyperexpert/ops/linear.hpp"

namespace hyperexpert::detail {

/// y + h[..., rank] · weight[out, rank]ᵀ, in one pass over y. It overwrites y and shares its
/// gradient, so nothing else may use y, not even the backward rule of the op that made it.
template <class B, class T>
Variable<B, T> add_linear(Recorder<B>& tape, const Variable<B, T>& y, const Variable<B, T>& h,
                          const Variable<B, T>& weight) {
  const LinearProducts<T> products{h.shape().rows(), weight.shape()[1], weight.shape()[0], h.data(),
                                   weight.weights()};
  const bool trains = h.needs_grad() || weight.needs_grad();
  const auto sum = trains && !y.needs_grad() ? output<T>(tape, y.shape(), h, weight) : y;
  Product<T> product = products.forward(sum.mutable_data());
  product.addend = y.data();
  multiply_matrices<B>(product);

  tape.record("add_linear", sum, [=](const T* dy) {
    if (const auto dh = h.grad_sink()) multiply_matrices<B>(products.input_gradient(dy, dh));
    if (const auto dw = weight.grad_sink()) multiply_matrices<B>(products.weight_gradient(dy, dw));
  });
  return sum;
}

}  // namespace hyperexpert::detail
