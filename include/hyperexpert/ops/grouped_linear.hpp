#pragma once

#include <span>

#include "hyperexpert/ops/linear.hpp"

namespace hyperexpert::detail {

/// y[rows of e] = x[rows of e] · weight_of(e)ᵀ, where expert e has the rows from starts[e] to
/// starts[e + 1]. An expert with no rows gets no gradient, which is not a zero gradient.
template <class B, class T, class WeightOf>
Variable<B, T> grouped_linear(Recorder<B>& tape, const Variable<B, T>& x,
                              std::span<const Index> starts, const WeightOf& weight_of) {
  const Index experts = std::ssize(starts) - 1;
  Variable<B, T>* weights = host_workspace<Variable<B, T>>(tape, experts).data();
  bool needs_grad = x.needs_grad();
  for (Index e = 0; e < experts; ++e) {
    weights[e] = tape.use(weight_of(static_cast<std::size_t>(e)));
    needs_grad = needs_grad || weights[e].needs_grad();
  }
  const Index* first = starts.data();
  const Index in = x.shape().width();
  const Index out = weights[0].shape()[0];
  const auto expert = [=](Index e) {
    return LinearProducts<T>{first[e + 1] - first[e], in, out, x.data() + first[e] * in,
                             weights[e].data()};
  };

  const auto y = tape.template new_variable<T>(x.shape().with(-1, out), needs_grad);
  multiply_each<T>(tape, experts,
                   [&](Index e) { return expert(e).forward(y.mutable_data() + first[e] * out); });
  tape.record("grouped_linear", y, [=, &tape](const T* dy) {
    if (const auto dx = x.grad_sink()) {
      multiply_each<T>(tape, experts, [&](Index e) {
        return expert(e).input_gradient(dy + first[e] * out,
                                        {dx.data + first[e] * in, dx.accumulate});
      });
    }
    multiply_each<T>(tape, experts, [&](Index e) {
      if (expert(e).rows == 0 || !weights[e].needs_grad()) return Product<T>{};
      return expert(e).weight_gradient(dy + first[e] * out, weights[e].grad_sink());
    });
  });
  return y;
}

}  // namespace hyperexpert::detail
