#pragma once

// The whole method, on a Decoder: survey, budget, and then choose, refit and train layer by layer.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "hyperexpert/shrink/model_widths.hpp"
#include "hyperexpert/shrink/refine.hpp"
#include "hyperexpert/shrink/sensitivity.hpp"

namespace hyperexpert {

struct ShrunkLayer {
  Index layer = 0;
  std::vector<Index> widths{};  // of the base, and then of each expert
  Refined kl{};                 // with what the layers before it lost
};

struct ShrinkOptions {
  double keep = 0;              // the share of the chosen layers' MLP parameters that stays
  std::vector<Index> layers{};  // none is all
  bool portable = false;        // even widths, for a stock checkpoint
  double passes = 2;            // of training; with 0, neurons are only chosen and refitted
  Index survey_tokens = 8192;   // for the sensitivities and the budget
  std::uint64_t seed = 0;
  std::function<void(const ShrunkLayer&)> on_layer{};
};

namespace detail {

/// `count` sequences that lie evenly over the ids, and the others.
template <class B>
std::pair<Tensor<B, std::int32_t>, Tensor<B, std::int32_t>> spread_sample(
    const Tensor<B, std::int32_t>& ids, Index count) {
  const Index all = ids.shape()[0];
  count = std::min(count, all);
  Tensor<B, std::int32_t> some(ids.shape().with(0, count));
  Tensor<B, std::int32_t> others(ids.shape().with(0, all - count));
  for (Index row = 0; row < all; ++row) {
    const Index taken = row * count / all;
    const bool is_taken = (row + 1) * count / all > taken;
    (is_taken ? some.slice(taken, taken + 1) : others.slice(row - taken, row - taken + 1))
        .assign(ids.slice(row, row + 1));
  }
  return {some, others};
}

}  // namespace detail

/// The chosen layers' present widths. It throws whatever `shrink` would of the options, so call it
/// before the long wait for a text.
template <class B, class T>
ModelWidths check_shrink(const Decoder<B, T>& model, const ShrinkOptions& options) {
  require(options.keep > 0 && options.keep < 1,
          "`keep` must be between 0 and 1, such as 0.75, but is ", options.keep);
  detail::require_rate("shrink", "`passes`", options.passes);
  detail::require_positive("shrink", "survey_tokens", options.survey_tokens);
  std::vector<Index> all(model.layers.size());
  std::iota(all.begin(), all.end(), 0);
  ModelWidths full = widths_of(model, options.layers.empty() ? all : options.layers);
  require(!options.portable || full.size() == all.size(),
          "a `portable` model has one width for all its layers, so it cannot take `layers`");
  if (options.portable) even_widths(full, options.keep);
  return full;
}

/// Replaces blocks by narrower ones, fitted on ids [sequences, time]. One sequence in 24 is held
/// out, and the result is the KL from the teacher on those.
template <class B, class T>
double shrink(Decoder<B, T>& model, const Tensor<B, std::int32_t>& ids,
              const ShrinkOptions& options) {
  const ModelWidths full = check_shrink(model, options);
  constexpr Index least_tokens = 128;
  require(ids.shape().rank() == 2 && ids.shape()[0] > 1 && ids.size() >= least_tokens,
          "shrink: the ids have shape ", ids.shape(),
          ", but must be [sequences, time], with at least two sequences and ", least_tokens,
          " tokens");
  detail::check_prompt(ids.to_vector(), model.options().vocab_size, "shrink");
  const auto [held_out, text] = detail::spread_sample(ids, detail::ceil_div(ids.shape()[0], 24));
  const Tensor<B, T> teacher = model.hidden(held_out);

  Rng rng(options.seed);
  const auto sample =
      detail::spread_sample(text, detail::ceil_div(options.survey_tokens, ids.shape()[1])).first;
  const auto sensitivity = sensitivities(model, sample, rng, full.begin()->first);
  const ModelWidths plan = options.portable
                               ? even_widths(full, options.keep)
                               : budgeted_widths(full, options.keep, model, sample, sensitivity);

  BlockWalk<B, T> walk(model, text);
  for (const auto& [layer, widths] : plan) {
    const Cache cache = walk.advance_to(layer);
    const PredictedKl<B, T> loss(cache, sensitivity[static_cast<std::size_t>(layer)]);
    HyperBlock<B, T> student = Neurons<B, T>(model.block(layer), cache, loss).narrowed(widths);
    const Refined kl = refine(student, cache, loss, {.passes = options.passes, .seed = rng.next()});
    // A new block on the same tensors has no gradients to keep.
    model.splice(layer, HyperBlock<B, T>(student.form, student.tensors())).train_norms();
    walk.note_replacement();
    if (options.on_layer) options.on_layer({layer, widths, kl});
  }
  return model.kl_divergence(held_out, teacher).item();
}

}  // namespace hyperexpert
