#pragma once

#include "hyperexpert/core/kernels/primitives.hpp"
#include "hyperexpert/ops/reduce.hpp"
#include "hyperexpert/ops/scale.hpp"

namespace hyperexpert {
namespace detail {

/// The three products of y[rows, out] = x[rows, in] · weight[out, in]ᵀ.
template <class T>
struct LinearProducts {
  Index rows;
  Index in;
  Index out;
  const T* x;
  WeightPointer<T> weight;

  template <class Out>
  Product<T, Out> forward(Out* y) const {
    return {rows, out, in, matrix(x, in), transposed(weight, in), y, out};
  }
  Product<T> input_gradient(const T* dy, Sink<T> dx) const {
    return Product<T>{rows, in, out, matrix(dy, out), matrix(weight, in)}.into(dx);
  }
  Product<T> weight_gradient(const T* dy, Sink<T> dw) const {
    return Product<T>{out, in, rows, transposed(dy, out), matrix(x, in)}.into(dw);
  }
};

/// Runs the product make(j) for every j < count, in one launch.
template <class T, class B, class Make>
void multiply_each(Recorder<B>& tape, Index count, const Make& make) {
  const std::span<Product<T>> list = host_workspace<Product<T>>(tape, count);
  for (Index j = 0; j < count; ++j) list[static_cast<std::size_t>(j)] = make(j);
  run<B>(Products<T>{list});
}

/// A product's factors share a type, so a float gradient is rounded before it meets bfloat16.
template <class T, class B, class From>
const T* narrowed(Recorder<B>& tape, const From* values, Index size) {
  if constexpr (std::same_as<T, From>) {
    return values;
  } else {
    T* copy = workspace<T>(tape, size);
    convert<B>(copy, values, size);
    return copy;
  }
}

/// y = x weightᵀ + bias + residual, the last two optional and added in the product's store.
template <class Out, class B, class T>
Variable<B, Out> affine(Recorder<B>& tape, const Variable<B, T>& x, const Variable<B, T>& weight,
                        const Variable<B, T>& bias = {}, const Variable<B, Out>& residual = {}) {
  const Shape& sizes = weight.shape();
  require(sizes.rank() == 2 && x.shape().rank() > 0 && x.shape().width() == sizes.width(),
          "linear: the input has shape ", x.shape(), " and the weight ", sizes,
          ", but they must be [..., in] and [out, in]");
  const LinearProducts<T> products{x.shape().rows(), sizes[1], sizes[0], x.data(),
                                   weight.weights()};
  require(!bias.has_value() || bias.shape() == Shape{products.out}, "linear: the bias has shape ",
          bias.shape(), ", but the weight ", sizes, " needs [", products.out, "]");

  const auto y = output<Out>(tape, x.shape().with(-1, products.out), x, weight, bias, residual);
  require(!residual.has_value() || residual.shape() == y.shape(), "linear: the residual has shape ",
          residual.shape(), ", but the output ", y.shape());
  Product<T, Out> product = products.forward(y.mutable_data());
  if (bias.has_value()) product.bias = bias.data();
  if (residual.has_value()) product.addend = residual.data();
  multiply_matrices<B>(product);

  tape.record("linear", y, [=, &tape](const Out* wide_dy) {
    pass_gradient(residual, wide_dy);
    const T* dy = narrowed<T>(tape, wide_dy, products.rows * products.out);
    if (const auto dx = x.grad_sink()) multiply_matrices<B>(products.input_gradient(dy, dx));
    if (const auto dw = weight.grad_sink()) multiply_matrices<B>(products.weight_gradient(dy, dw));
    if (const auto db = bias.grad_sink()) {
      sum_columns(tape, products.rows, products.out, Read<T>{dy, products.out}, db);
    }
  });
  return y;
}

}  // namespace detail

/// y[..., out] = x[..., in] · weight[out, in]ᵀ
template <class B, Operand X, Operand W>
auto linear(Recorder<B>& tape, const X& x, const W& weight) {
  static_assert(detail::check_same_scalar<ScalarOf<X>, ScalarOf<W>>());
  return detail::affine<ScalarOf<X>>(tape, tape.use(x), tape.use(weight));
}

/// y[..., out] = x[..., in] · weight[out, in]ᵀ + bias[out]
template <class B, Operand X, Operand W, Operand Bias>
auto linear(Recorder<B>& tape, const X& x, const W& weight, const Bias& bias) {
  static_assert(detail::check_same_scalar<ScalarOf<X>, ScalarOf<W>, ScalarOf<Bias>>());
  return detail::affine<ScalarOf<X>>(tape, tape.use(x), tape.use(weight), tape.use(bias));
}

}  // namespace hyperexpert
