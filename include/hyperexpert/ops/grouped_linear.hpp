#pragma once

#include <span>

#include "hyperexpert/ops/linear.hpp"

namespace hyperexpert::detail {

/// One expert's part of a grouped product.
template <class B, class T>
struct Group {
  Variable<B, T> weight{};  // [out, in]
  Variable<B, T> bias{};    // [out], optional
  Index x_at = 0;           // where its rows start, in elements
  Index y_at = 0;
};

/// y[rows of e] = x[rows of e] · weightᵀ + bias, for expert e's rows from starts[e] to starts[e +
/// 1] and its layer_of(e). Experts may differ in both widths, so x and y hold the rows end to end,
/// and y has rank 1. An expert with no rows gets no gradient, which is not a zero gradient.
template <class B, class T, class LayerOf>
Variable<B, T> grouped_linear(Recorder<B>& tape, const Variable<B, T>& x,
                              std::span<const Index> starts, const LayerOf& layer_of) {
  const Index experts = std::ssize(starts) - 1;
  const Index* first = starts.data();
  Group<B, T>* groups = host_workspace<Group<B, T>>(tape, experts + 1).data();
  const auto products = [=](Index e) {
    const Variable<B, T>& weight = groups[e].weight;
    return LinearProducts<T>{first[e + 1] - first[e], weight.shape()[1], weight.shape()[0],
                             x.data() + groups[e].x_at, weight.data()};
  };
  bool needs_grad = x.needs_grad();
  for (Index e = 0; e < experts; ++e) {
    const auto& layer = layer_of(static_cast<std::size_t>(e));
    groups[e].weight = tape.use(layer.weight);
    if (layer.bias) groups[e].bias = tape.use(*layer.bias);
    needs_grad = needs_grad || groups[e].weight.needs_grad() || groups[e].bias.needs_grad();
    groups[e + 1].x_at = groups[e].x_at + products(e).rows * products(e).in;
    groups[e + 1].y_at = groups[e].y_at + products(e).rows * products(e).out;
  }

  const auto y = tape.template new_variable<T>({groups[experts].y_at}, needs_grad);
  multiply_each<T>(tape, experts, [&](Index e) {
    Product<T> product = products(e).forward(y.mutable_data() + groups[e].y_at);
    if (groups[e].bias.has_value()) product.bias = groups[e].bias.data();
    return product;
  });
  tape.record("grouped_linear", y, [=, &tape](const T* dy) {
    if (const auto dx = x.grad_sink()) {
      multiply_each<T>(tape, experts, [&](Index e) {
        return products(e).input_gradient(dy + groups[e].y_at,
                                          {dx.data + groups[e].x_at, dx.accumulate});
      });
    }
    multiply_each<T>(tape, experts, [&](Index e) {
      if (products(e).rows == 0 || !groups[e].weight.needs_grad()) return Product<T>{};
      return products(e).weight_gradient(dy + groups[e].y_at, groups[e].weight.grad_sink());
    });
    for (Index e = 0; e < experts; ++e) {
      if (!groups[e].bias.needs_grad() || products(e).rows == 0) continue;
      sum_columns(tape, products(e).rows, products(e).out,
                  Read<T>{dy + groups[e].y_at, products(e).out}, groups[e].bias.grad_sink());
    }
  });
  return y;
}

}  // namespace hyperexpert::detail
