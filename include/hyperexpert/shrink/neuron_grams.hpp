#pragma once

// How a block's neurons fire together on a cache. Each token's neurons are scaled by all that
// multiplies them on their way to y, and by the root of the token's weight in the loss.

#include <vector>

#include "hyperexpert/nn/hyper_block.hpp"
#include "hyperexpert/walk/gram.hpp"
#include "hyperexpert/walk/predicted_kl.hpp"

namespace hyperexpert::detail {

/// The part of that scale which a token's MLPs of one kind share.
template <class T>
struct TokenGain {
  RelativeWeight weigh;
  Index width;
  Wide<T> eps;
  const T* y;
  const T* normed[2];  // optional: rows whose RMS a later norm divides by
  const T* logits;     // optional: of a sigmoid gate
  Wide<T>* gains;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const Index at = token * width;
    Wide<T> squared = weigh(team, y + at, width);
    for (const T* row : normed) {
      if (row == nullptr) continue;
      const auto sum =
          team.sum(width, [&](Index i) { return widen(row[at + i]) * widen(row[at + i]); });
      squared /= sum / static_cast<Wide<T>>(width) + eps;
    }
    const Wide<T> open = logits != nullptr ? sigmoid(widen(logits[token])) : 1;
    team.once([&] { gains[token] = open * square_root(squared); });
  }
};

/// out[row] = gain · [1, neurons[row]], with the 1 only for an MLP that has an output bias.
template <class T>
struct ScaleNeurons {
  Index width;
  Index constant;  // 1 or 0
  const T* neurons;
  const Wide<T>* gains;
  const Index* assignments;  // of an expert's rows; null for the base
  const Wide<T>* routing_weights;
  Index top_k;
  Wide<T>* out;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Wide<T> gain = assignments != nullptr
                             ? gains[assignments[row] / top_k] * routing_weights[assignments[row]]
                             : gains[row];
    Wide<T>* to = out + row * (constant + width);
    const T* from = neurons + row * width;
    team.once([&] { to[0] = gain; });
    team.for_each(width, [&](Index i) { to[constant + i] = gain * widen(from[i]); });
  }
};

template <class B, class T>
Index constant_neurons(const BlockMlp<B, T>& mlp) {
  return mlp.down.bias ? 1 : 0;
}

template <class B, class T>
void add_neurons(std::vector<Gram<B, Wide<T>>>& grams, const HyperBlock<B, T>& block,
                 const RelativeWeight& weight, const Batch<B, T>& batch) {
  using A = Wide<T>;
  Recorder<B>& tape = inference_recorder<B>();
  const Scope<B> scratch(tape);
  const Index tokens = batch.x.shape().rows();
  auto pass = block.activate(tape, tape.use(batch.x));
  if (block.post_norm || block.base_post_norm || block.routed_post_norm) block.finish(tape, pass);

  const auto data = [](const Variable<B, T>& value, bool counts = true) {
    return counts && value.has_value() ? value.data() : nullptr;
  };
  const auto gains = [&](const T* normed, const T* logits) {
    A* out = workspace<A>(tape, tokens);
    for_each_row<B>(tokens, block.form.d,
                    TokenGain<T>{weight,
                                 block.form.d,
                                 static_cast<A>(block.form.eps),
                                 batch.y.data(),
                                 {normed, data(pass.sum, bool(block.post_norm))},
                                 logits,
                                 out});
    return out;
  };
  const auto add = [&](std::size_t i, Index rows, const T* neurons, const A* by,
                       const Index* order) {
    if (block.mlps[i].width() == 0) return;
    const Scope<B> own(tape);
    A* scaled = workspace<A>(tape, rows * grams[i].width());
    for_each_row<B>(
        rows, grams[i].width(),
        ScaleNeurons<T>{block.mlps[i].width(), constant_neurons(block.mlps[i]), neurons, by, order,
                        order != nullptr ? pass.routes.weights.data() : nullptr, block.form.top_k,
                        scaled});
    grams[i].add(scaled, rows);
  };

  add(0, tokens, data(pass.base_neurons),
      gains(data(pass.base, bool(block.base_post_norm)), data(pass.base_logits)), nullptr);
  const A* routed_gains = gains(data(pass.routed, bool(block.routed_post_norm)), nullptr);
  const T* neurons = data(pass.expert_neurons);
  const Assignments& sorted = pass.routes.rows;
  for (std::size_t i = 1; i < sorted.starts.size(); ++i) {
    const Index rows = sorted.starts[i] - sorted.starts[i - 1];
    add(i, rows, neurons, routed_gains, sorted.order + sorted.starts[i - 1]);
    neurons += rows * block.mlps[i].width();
  }
}

/// One for each of the block's MLPs.
template <class B, class T>
std::vector<Gram<B, Wide<T>>> neuron_grams(const HyperBlock<B, T>& block, const Cache& cache,
                                           const std::vector<Index>& rows,
                                           const RelativeWeight& weight) {
  std::vector<Gram<B, Wide<T>>> grams;
  grams.reserve(block.mlps.size());
  for (const auto& mlp : block.mlps) grams.emplace_back(constant_neurons(mlp) + mlp.width());
  // An expert gets only a part of a piece, and a GPU needs a large one to be busy.
  const std::size_t piece = !B::is_host ? 8192 : block.router ? 2048 : 512;
  for_each_batch<B, T>(cache, rows, piece,
                       [&](const Batch<B, T>& batch) { add_neurons(grams, block, weight, batch); });
  return grams;
}

}  // namespace hyperexpert::detail
