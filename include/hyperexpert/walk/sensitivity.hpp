#pragma once

// How much each block's errors move a model's predictions: M = E[g gᵀ], where g is the gradient at
// the block's Y of the cross-entropy against tokens drawn from those predictions. This is the
// Fisher information of Y, so an error e costs about ½ eᵀ M e nats of KL.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "hyperexpert/ops/sum.hpp"
#include "hyperexpert/walk/gram.hpp"
#include "hyperexpert/walk/layer_source.hpp"
#include "hyperexpert/walk/text.hpp"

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

/// The host's bytes for them. A layer's matrix takes the place of its inputs.
inline double sensitivities_memory(Index tokens, Index d, Index layers) {
  return static_cast<double>(layers * d) * static_cast<double>(std::max(2 * tokens, 4 * d));
}

}  // namespace detail

/// M [d, d] for each layer from `first_layer` on, and an empty tensor for those before it, from one
/// walk there and back over ids [sequences, time]. It holds one layer's weights at a time, and each
/// layer's inputs in bf16. No parameter's gradient is touched.
template <class B, class T>
std::vector<Tensor<EigenCpu, float>> sensitivities(
    const LayerSource<B, T>& source, const HostIds& ids, Rng& rng, Index first_layer = 0,
    const OnPiece& on_piece = [](Index, Index) {}) {
  detail::require_text("sensitivities", ids, source.options());
  source.require_layer("sensitivities", first_layer);
  const Index depth = source.depth();
  const Index d = source.options().n_embd;
  detail::require_memory<EigenCpu>(
      "keeping the layers' inputs for the sensitivities",
      detail::sensitivities_memory(ids.size(), d, depth - first_layer));
  GrowingTape<B> tape;
  tape.set_training(false);
  tape.set_trains_parameters(false);

  std::vector<Tensor<B, T>>
      stream;  // hidden states on the way there, and gradients on the way back
  const auto pass = [&](Index layer, Index passes, const auto& change) {
    for (std::size_t i = 0; i < stream.size(); ++i) {
      tape.clear();
      stream[i] = change(stream[i], i);
      on_piece(layer, passes * stream[i].shape().rows());
    }
    tape.clear();
  };
  {
    const auto ends = source.ends();
    for (const HostIds& part : detail::pieces_of(ids))
      stream.push_back(ends->embed(tape, tape.use(copy_to<B>(part))).to_tensor());
    tape.clear();
  }
  std::vector<Tensor<EigenCpu, bfloat16>> inputs;
  for (Index number = 0; number < depth; ++number) {
    const auto layer = source.layer(number);
    pass(number, 1, [&](const Tensor<B, T>& h, std::size_t /*piece*/) {
      if (number > first_layer) inputs.push_back(copy_to<EigenCpu>(cast<bfloat16>(h)));
      return layer->forward(tape, tape.use(h)).to_tensor();
    });
  }
  {
    const auto ends = source.ends();
    pass(depth, 2, [&](const Tensor<B, T>& h, std::size_t /*piece*/) {
      return detail::fisher_gradient(tape, *ends, h, rng);
    });
  }

  std::vector<Tensor<EigenCpu, float>> all(static_cast<std::size_t>(depth));
  for (Index number = depth - 1; number >= first_layer; --number) {
    const bool is_last = number == first_layer;
    const auto layer = is_last ? source.attention(number) : source.layer(number);
    const std::size_t earlier = is_last ? 0 : inputs.size() - stream.size();
    Gram<B, T> gram(d);
    pass(number, is_last ? 0 : 2, [&](const Tensor<B, T>& gradient, std::size_t piece) {
      gram.add(layer->leave(tape, tape.use(gradient)).to_tensor());  // a factor is its own adjoint
      if (is_last) return gradient;
      const auto h = tape.watch(cast<T>(copy_to<B>(inputs[earlier + piece])));
      tape.backward(sum(tape, multiply(tape, layer->forward(tape, h), gradient)));
      return h.grad();
    });
    inputs.resize(earlier);
    all[static_cast<std::size_t>(number)] = gram.divided_by(gram.rows());
  }
  return all;
}

/// The same for a model in memory.
template <class B, class T>
std::vector<Tensor<EigenCpu, float>> sensitivities(const Decoder<B, T>& model,
                                                   const Tensor<B, std::int32_t>& ids, Rng& rng,
                                                   Index first_layer = 0) {
  return sensitivities(LayerSource<B, T>(model), copy_to<EigenCpu>(ids), rng, first_layer);
}

}  // namespace hyperexpert
