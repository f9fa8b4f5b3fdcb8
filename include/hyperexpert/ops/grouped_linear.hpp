#pragma once

#include <functional>
#include <span>
#include <vector>

#include "hyperexpert/ops/dispatch.hpp"
#include "hyperexpert/ops/linear.hpp"

namespace hyperexpert {
namespace detail {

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
                             x.data() + groups[e].x_at, weight.weights()};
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

}  // namespace detail

/// Takes each expert's rows of x[tokens · k, in] through that expert's Linear, in one launch, and
/// gives [tokens · k, out]. `experts` are the layers, or modules of which `layer` picks one, such
/// as &Expert::up. An expert that has no rows gets no gradient.
template <class B, Operand X, class Expert, class Pick = std::identity>
auto grouped_linear(Recorder<B>& tape, const X& x, const ExpertOrder<B>& order,
                    const std::vector<Expert>& experts, const Pick& layer = {}) {
  const auto layer_of = [&](std::size_t e) -> const auto& {
    return std::invoke(layer, experts[e]);
  };
  static_assert(detail::check_same_scalar<ScalarOf<X>, ScalarOf<decltype(layer_of(0).weight)>>());
  require(std::ssize(experts) == order.experts(), "grouped_linear: there are ", experts.size(),
          " layers, but the order is for ", order.experts(), " experts");
  const Shape sizes = layer_of(0).weight.shape();
  for (std::size_t e = 1; e < experts.size(); ++e) {
    const auto& weight = layer_of(e).weight;
    require(weight.shape() == sizes, "grouped_linear: the weight of expert ", e, " has shape ",
            weight.shape(), ", but the first ", sizes);
    for (std::size_t other = 0; other < e && !weight.frozen(); ++other) {
      require(layer_of(other).weight.is_int8() ||
                  weight.value().data() != layer_of(other).weight.value().data(),
              "grouped_linear: experts ", other, " and ", e,
              " share a weight; take the rows through hx::linear for a layer that experts share");
    }
  }
  const Index rows = order.shape().size();
  require(x.shape() == Shape{rows, sizes[1]}, "grouped_linear: the input has shape ", x.shape(),
          ", but must be ", Shape{rows, sizes[1]}, ", as dispatch gives it");
  return detail::grouped_linear(tape, tape.use(x), order.on(tape).starts, layer_of)
      .reshape({rows, sizes[0]});
}

}  // namespace hyperexpert
