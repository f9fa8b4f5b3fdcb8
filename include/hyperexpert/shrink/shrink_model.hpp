#pragma once

// The whole method, on a Decoder: survey, budget, and then choose, refit and train layer by layer.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "hyperexpert/shrink/defaults.hpp"
#include "hyperexpert/shrink/model_widths.hpp"
#include "hyperexpert/shrink/refine.hpp"
#include "hyperexpert/walk/job_options.hpp"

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
  /// Of training; by default as ShrinkDefaults says. With 0, neurons are only chosen and refitted.
  std::optional<double> passes{};
  Index survey_tokens = ShrinkDefaults::survey_tokens;
  std::uint64_t seed = 0;
  std::function<void(const ShrunkLayer&)> on_layer{};
  bool exact = false;  // without Bf16Products
  // These two are for a model's folder.
  Index tokens = 49152;  // for the model to write, where no ids are given
  JobOptions job{};
};

namespace detail {

/// `full` are the chosen layers' present widths.
HX_COLD void check_shrinking(const ModelWidths& full, Index depth, const ShrinkOptions& options) {
  require(options.keep > 0 && options.keep < 1,
          "`keep` must be between 0 and 1, such as 0.75, but is ", options.keep);
  require_rate("shrink", "`passes`", options.passes.value_or(0));
  require(options.passes <= 1000, "shrink: `passes` must be at most 1000, but is ",
          options.passes.value_or(0));
  require_positive("shrink", "survey_tokens", options.survey_tokens);
  require(!options.portable || std::ssize(full) == depth,
          "a `portable` model has one width for all its layers, so it cannot take `layers`");
  if (options.portable) even_widths(full, options.keep);
  const Index step = width_step(full, options.portable);
  Index least = 0;
  Index all = 0;
  for (const auto& [layer, widths] : full) {
    least += std::min(widths.front(), step);
    all += std::reduce(widths.begin(), widths.end());
  }
  require(static_cast<double>(least) <= options.keep * static_cast<double>(all) + 1e-6,
          "`keep` is ", options.keep, ", but the narrowest blocks have ", least, " of the ", all,
          " neurons");
}

inline double passes_for(const ShrinkOptions& options, const ModelWidths& full, Index tokens) {
  const auto is_routed = [](const auto& entry) { return entry.second.size() > 1; };
  return options.passes.value_or(
      ShrinkDefaults::passes(tokens, std::any_of(full.begin(), full.end(), is_routed)));
}

/// Chooses, refits and trains. A block that loses no neuron stays as it is. The result has no
/// gradients to keep.
template <class B, class T>
HyperBlock<B, T> shrunk_block(const HyperBlock<B, T>& teacher, const Cache& cache,
                              const Tensor<EigenCpu, float>& sensitivity, double passes,
                              const ShrinkOptions& options, ShrunkLayer& layer,
                              const TrainCallbacks& callbacks = {}) {
  const PredictedKl<B, T> loss(cache, sensitivity);
  const bool is_whole = layer.widths == widths_of(teacher);
  const HyperBlock<B, T> student = is_whole
                                       ? HyperBlock<B, T>(teacher.form, teacher.tensors())
                                       : Neurons<B, T>(teacher, cache, loss).narrowed(layer.widths);
  const std::uint64_t seed = options.seed + static_cast<std::uint64_t>(layer.layer);
  layer.kl =
      refine(student, cache, loss, {.passes = is_whole ? 0 : passes, .seed = seed}, callbacks);
  return {student.form, student.tensors()};
}

}  // namespace detail

/// The chosen layers' present widths. It throws whatever `shrink` would of the options, so call it
/// before the long wait for a text.
template <class B, class T>
ModelWidths check_shrink(const Decoder<B, T>& model, const ShrinkOptions& options) {
  std::vector<Index> all(model.layers.size());
  std::iota(all.begin(), all.end(), 0);
  ModelWidths full = widths_of(model, options.layers.empty() ? all : options.layers);
  detail::check_shrinking(full, model.depth(), options);
  return full;
}

/// Replaces blocks by narrower ones, fitted on ids [sequences, time]. One sequence in 24 is held
/// out, and the result is the KL from the teacher on those.
template <class B, class T>
double shrink(Decoder<B, T>& model, const Tensor<B, std::int32_t>& ids,
              const ShrinkOptions& options) {
  const ModelWidths full = check_shrink(model, options);
  const Bf16Products products(!options.exact);
  const LayerSource<B, T> teacher(model);
  const WalkText text = WalkText::split(ids);
  Walk<B, T> walk(teacher, text);

  Rng rng(options.seed);
  const HostIds sample = text.sample(options.survey_tokens);
  const auto sensitivity = sensitivities(teacher, sample, rng, full.begin()->first);
  const ModelWidths plan = options.portable
                               ? even_widths(full, options.keep)
                               : budgeted_widths(full, options.keep, teacher, sample, sensitivity);
  const double passes = detail::passes_for(options, full, text.training.size());
  for (const auto& [layer, widths] : plan) {
    const Cache cache = walk.advance_to(layer);
    ShrunkLayer done{layer, widths};
    const auto& own = sensitivity[static_cast<std::size_t>(layer)];
    model.splice(layer, detail::shrunk_block(model.block(layer), cache, own, passes, options, done))
        .train_norms();
    walk.replace(teacher.layer(layer));
    if (options.on_layer) options.on_layer(done);
  }
  return walk.finish().students;
}

}  // namespace hyperexpert
