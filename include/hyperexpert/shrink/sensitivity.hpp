#pragma once

// How much each block's errors move a model's predictions: M = E[g gᵀ], where g is the gradient at
// the block's Y of the cross-entropy against tokens drawn from those predictions. This is the
// Fisher information of Y, so an error e costs about ½ eᵀ M e nats of KL.

#include <cstdint>
#include <vector>

#include "hyperexpert/models/decoder.hpp"
#include "hyperexpert/ops/sum.hpp"
#include "hyperexpert/shrink/gram.hpp"

namespace hyperexpert {
namespace detail {

/// A slope with the covariance of a drawn token's, diag(p) − p pᵀ, and no draw from p:
/// s − p Σ s, where s is √p with random signs. It has no value.
struct FisherTerm {
  DropoutMask coin;  // 0 or 2
  Index first_row;

  template <class Team, class A, class WithSlope>
  HX_KERNEL RowLoss<A> operator()(Team team, Index row, const A* logits, Index classes,
                                  const WithSlope& with_slope) const {
    const auto p = Softmax<A>::of(team, logits, classes);
    const auto root = [&](Index i) {
      return (coin.factor<A>(first_row + row, i) - 1) *
             exponential(p.log_probability(logits[i]) / 2);
    };
    const A total = team.sum(classes, root);
    with_slope([&](Index i) {
      const A s = root(i);
      return s - s * s * total;
    });
    return {0, 1};
  }
};

/// The gradient at the last layer's output h.
template <class B, class T>
Tensor<B, T> fisher_gradient(Recorder<B>& tape, const Decoder<B, T>& model, const Tensor<B, T>& h,
                             Rng& rng) {
  const DropoutMask coin{rng.next(), 1 << 29, 2};
  const auto watched = tape.watch(h);
  const auto mean = head_loss(tape, "sensitivities", model.finish(tape, watched),
                              tape.use(model.head()), {.cap = model.options().logit_cap},
                              [&](Index first, Index /*rows*/) { return FisherTerm{coin, first}; });
  tape.backward(scale(tape, mean, static_cast<double>(h.shape().rows())));
  return watched.grad();
}

}  // namespace detail

/// M [d, d] for each layer from `first_layer` on, and an empty tensor for those before it, from one
/// backward pass over ids [sequences, time]. Each layer runs again on the way back, so the tape
/// holds one at a time. No parameter's gradient is touched.
template <class B, class T>
std::vector<Tensor<EigenCpu, float>> sensitivities(const Decoder<B, T>& model,
                                                   const Tensor<B, std::int32_t>& ids, Rng& rng,
                                                   Index first_layer = 0) {
  require(ids.shape().rank() == 2 && ids.size() > 0, "sensitivities: the ids have shape ",
          ids.shape(), ", but must be [sequences, time] and not empty");
  require(first_layer >= 0 && first_layer < model.depth(), "sensitivities: there is no layer ",
          first_layer, "; the model has layers 0 to ", model.depth() - 1);
  const auto first = static_cast<std::size_t>(first_layer);
  std::vector<Gram<B, T>> grams;
  for (std::size_t i = first; i < model.layers.size(); ++i)
    grams.emplace_back(model.options().n_embd);
  GrowingTape<B> tape;
  tape.set_training(false);
  tape.set_trains_parameters(false);

  const Index sequences = ids.shape()[0];
  const Index batch = detail::ceil_div(detail::inference_tile, ids.shape()[1]);
  for (Index row = 0; row < sequences; row += batch) {
    const auto part = ids.slice(row, detail::smaller(row + batch, sequences));
    std::vector inputs{model.embed(tape, tape.use(part)).to_tensor()};
    for (const auto& layer : model.layers) {
      tape.clear();
      inputs.push_back(layer.forward(tape, tape.use(inputs.back())).to_tensor());
    }
    Tensor<B, T> gradient = detail::fisher_gradient(tape, model, inputs.back(), rng);
    for (std::size_t i = model.layers.size(); i-- > first;) {
      tape.clear();
      const auto& layer = model.layers[i];
      grams[i - first].add(
          layer.leave(tape, tape.use(gradient)).to_tensor());  // a factor is its own adjoint
      if (i == first) break;
      const auto h = tape.watch(inputs[i]);
      tape.backward(sum(tape, multiply(tape, layer.forward(tape, h), gradient)));
      gradient = h.grad();
    }
  }

  std::vector<Tensor<EigenCpu, float>> all(first);
  for (const auto& gram : grams) all.push_back(gram.divided_by(gram.rows()));
  return all;
}

}  // namespace hyperexpert
