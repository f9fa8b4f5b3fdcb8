#pragma once

#include "hyperexpert/ops/reduce.hpp"

namespace hyperexpert {
namespace detail {

template <class T>
struct StandardRows {
  Index width;
  const T* x;
  Wide<T>* mean;               // [rows]
  Wide<T>* inverse_deviation;  // [rows]

  /// x̂ = (x − mean) / deviation
  HX_KERNEL Wide<T> operator()(Index row, Index i) const {
    return (widen(x[row * width + i]) - mean[row]) * inverse_deviation[row];
  }
};

template <class T>
struct LayerNormForward {
  StandardRows<T> standard;
  const T* weight;
  const T* bias;  // optional
  Wide<T> eps;
  T* y;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    using A = Wide<T>;
    const Index width = standard.width;
    const T* x = standard.x + row * width;
    const A mean = team.sum(width, [&](Index i) { return widen(x[i]); }) / static_cast<A>(width);
    const A energy =
        team.sum(width, [&](Index i) { return (widen(x[i]) - mean) * (widen(x[i]) - mean); });
    const A inverse = 1 / square_root(energy / static_cast<A>(width) + eps);
    team.once([&] {
      standard.mean[row] = mean;
      standard.inverse_deviation[row] = inverse;
    });
    const auto scaled = [&](Index i) { return (widen(x[i]) - mean) * inverse * widen(weight[i]); };
    T* out = y + row * width;
    if (bias != nullptr) {
      team.for_each(width, [&](Index i) { out[i] = static_cast<T>(scaled(i) + widen(bias[i])); });
    } else {
      team.for_each(width, [&](Index i) { out[i] = static_cast<T>(scaled(i)); });
    }
  }
};

/// With g = weight ⊙ dy: dx = (g − mean(g) − x̂ mean(g x̂)) / deviation.
template <class T>
struct LayerNormBackward {
  StandardRows<T> standard;
  const T* weight;
  const T* dy;
  Sink<T> dx;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    using A = Wide<T>;
    const Index width = standard.width;
    const auto g = [&](Index i) { return widen(weight[i]) * widen(dy[row * width + i]); };
    const A level = team.sum(width, g) / static_cast<A>(width);
    const A along =
        team.sum(width, [&](Index i) { return g(i) * standard(row, i); }) / static_cast<A>(width);
    const A inverse = standard.inverse_deviation[row];
    team.for_each(width, [&](Index i) {
      dx.put(row * width + i, (g(i) - level - standard(row, i) * along) * inverse);
    });
  }
};

template <class T>
struct LayerNormWeightTerm {
  StandardRows<T> standard;
  Read<T> dy;
  HX_KERNEL Wide<T> operator()(Index row, Index i) const { return dy(row, i) * standard(row, i); }
};

template <class B, class T>
Variable<B, T> standardize(Recorder<B>& tape, const Variable<B, T>& x, const Variable<B, T>& weight,
                           const Variable<B, T>& bias, double eps) {
  using A = Wide<T>;
  const Index rows = x.shape().rows();
  const Index width = x.shape().width();
  require(x.shape().rank() > 0 && weight.shape() == Shape{width},
          "layer_norm: the input has shape ", x.shape(), " and the weight ", weight.shape(),
          ", but they must be [..., d] and [d]");
  require(!bias.has_value() || bias.shape() == weight.shape(), "layer_norm: the bias has shape ",
          bias.shape(), ", but the weight ", weight.shape());
  require_rate("layer_norm", "eps", eps);

  const auto y = output<T>(tape, x.shape(), x, weight, bias);
  const StandardRows<T> standard{width, x.data(), workspace<A>(tape, rows),
                                 workspace<A>(tape, rows)};
  for_each_row<B>(
      rows, width,
      LayerNormForward<T>{standard, weight.data(), bias.has_value() ? bias.data() : nullptr,
                          static_cast<A>(eps), y.mutable_data()});
  tape.record("layer_norm", y, [=, &tape](const T* dy) {
    if (const auto dx = x.grad_sink())
      for_each_row<B>(rows, width, LayerNormBackward<T>{standard, weight.data(), dy, dx});
    if (const auto dw = weight.grad_sink())
      sum_columns(tape, rows, width, LayerNormWeightTerm<T>{standard, {dy, width}}, dw);
    if (const auto db = bias.grad_sink()) sum_columns(tape, rows, width, Read<T>{dy, width}, db);
  });
  return y;
}

}  // namespace detail

/// y = (x − mean(x)) / √(variance(x) + eps) ⊙ weight + bias, over the last dimension (Ba, Kiros and
/// Hinton, "Layer Normalization", 2016)
template <class B, Operand X, Operand W, Operand Bias>
auto layer_norm(Recorder<B>& tape, const X& x, const W& weight, const Bias& bias,
                double eps = 1e-5) {
  static_assert(detail::check_same_scalar<ScalarOf<X>, ScalarOf<W>, ScalarOf<Bias>>());
  return detail::standardize(tape, tape.use(x), tape.use(weight), tape.use(bias), eps);
}

/// The same with no bias.
template <class B, Operand X, Operand W>
auto layer_norm(Recorder<B>& tape, const X& x, const W& weight, double eps = 1e-5) {
  static_assert(detail::check_same_scalar<ScalarOf<X>, ScalarOf<W>>());
  return detail::standardize(tape, tape.use(x), tape.use(weight), {}, eps);
}

}  // namespace hyperexpert
