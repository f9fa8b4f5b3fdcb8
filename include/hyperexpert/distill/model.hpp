#pragma once

// All of a model's blocks, or some, to hyper-experts: from its folder to a new one.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "hyperexpert/distill/layers.hpp"
#include "hyperexpert/distill/scaled_kl.hpp"
#include "hyperexpert/walk/model_job.hpp"

namespace hyperexpert {

/// The fields that DistillOptions has too mean the same.
struct DistillModelOptions {
  /// Each expert's share of its block's parameters. It chooses the sizes that are not given.
  std::optional<double> keep{};
  std::vector<Index> layers{};  // none is all
  std::optional<Index> c{};
  std::optional<Index> r{};
  std::optional<Index> b{};
  Index top_k = 0;
  GeneratorForm form = GeneratorForm::gated;
  bool normalize = true;
  std::optional<Index> steps{};  // for each layer; by default as `default_steps` says
  Index batch = 512;
  std::optional<double> lr{};
  std::uint64_t seed = 0;
  bool lean = false;
  Index multiple = 1;
  Index buffer_mib = 128;
  Index survey_tokens = 8192;  // for the sensitivities
  bool exact = false;          // without Bf16Products
  JobOptions job{};

  /// Two passes over the text.
  Index default_steps(Index tokens) const {
    constexpr Index least = 100;
    return std::max(least, detail::ceil_div(2 * tokens, std::max<Index>(batch, 1)));
  }
};

namespace detail {

HX_COLD DistillOptions for_one_layer(const DistillModelOptions& given, Index tokens, DType dtype) {
  require(given.keep || given.c || given.r || given.b,
          "distill: give `keep`, or the sizes `c`, `r` and `b`");
  require(!given.keep || (*given.keep > 0 && *given.keep < 1),
          "`keep` must be between 0 and 1, such as 0.3, but is ", given.keep.value_or(0));
  require_positive("distill", "survey_tokens", given.survey_tokens);
  const auto listed = [](std::optional<Index> size) {
    return size ? std::vector{*size} : std::vector<Index>{};
  };
  DistillOptions options{.c = listed(given.c),
                         .r = listed(given.r),
                         .b = listed(given.b),
                         .steps = given.steps.value_or(given.default_steps(tokens)),
                         .batch = given.batch,
                         .lr = given.lr,
                         .seed = given.seed,
                         .normalize = given.normalize,
                         .lean = given.lean,
                         .buffer_mib = given.buffer_mib,
                         .multiple = given.multiple,
                         .form = given.form,
                         .top_k = given.top_k};
  check_options(options, dtype);
  return options;
}

/// The expert for a block of so many parameters.
HX_COLD Sizes sizes_for(Index d, Index block, std::optional<double> keep,
                        const DistillOptions& options) {
  const auto most = static_cast<Index>(keep.value_or(0) * static_cast<double>(block));
  require(approximate_params(size_grid(d, options).front()) < 1e15,
          "distill: an expert of these sizes is too large for any memory");
  const Sizes sizes = keep ? sizes_within(d, most, options) : size_grid(d, options).front();
  require_enough_codes(sizes.c, sizes.top_k);
  const Index values = Candidate{"", sizes}.parameters() + untrained_values(d, options);
  require(!keep || values <= most, "`keep` is ", keep.value_or(0), ", which leaves ", most,
          " of a block's ", block, " parameters, but an expert with c = ", sizes.c,
          ", r = ", sizes.r, " and b = ", sizes.b, " has ", values);
  return sizes;
}

template <class B, class T>
PlannedStudent planned_expert(const Sizes& sizes, const DistillOptions& options, Index tokens,
                              Index checkpoint_every) {
  const double parameters = approximate_params(sizes);
  const auto d = static_cast<double>(sizes.d);
  const auto batch = static_cast<double>(options.batch);
  const auto state = static_cast<double>(sizeof(T) + optimizer_bytes<T>(options));
  const auto read = static_cast<double>(params_per_token(sizes));
  const auto stream = BatchStream<B, T>::memory_for(
      {.batch = options.batch, .buffer_mib = options.buffer_mib, .steps = options.steps}, tokens,
      sizes.d);
  const double memory = parameters * (state + sizeof(T)) +
                        batch * activations_per_token({sizes}, options) * sizeof(T) + stream.tokens;
  const bool saves = checkpoint_every > 0 && checkpoint_every < options.steps;
  return {Candidate{"", sizes}.parameters() + untrained_values(sizes.d, options),
          {memory, static_cast<double>(options.steps) * batch * (3 * read + d * d)},
          read,
          saves ? parameters * state : 0,
          stream.staging};
}

/// None if it was stopped, with a checkpoint in the run's folder.
template <class B, class T>
std::optional<FittedLayer> fit_expert(const Sizes& sizes, const Cache& cache,
                                      const Tensor<EigenCpu, float>& sensitivity,
                                      const DistillOptions& options, const RunContext& context) {
  Scaling scaling(cache);
  scaling.weight.by_smaller = true;
  const PredictedKl<B, T> kl(cache, sensitivity);
  const double damping = damping_of(scaling, options);
  Rng rng(options.seed);
  SideBySide<ScaledExpert<B, T>> students;
  const auto& expert =
      std::get<0>(students.models.emplace_back(fresh_expert<B, T>(sizes, damping, rng))).expert;
  FitOptions steps = recipe({{"expert", sizes}}, damping, options);
  steps.log_held_out = false;
  Fitting<B, T, decltype(students)> fitting(students, cache, scaling, steps);
  if (!fitting.run(context, ScaledKl<B, T>(kl, cache, scaling))) return std::nullopt;
  return FittedLayer{
      {by_name(StateDict(expert)), std::nullopt, expert.options()},
      {.parameters = count_parameters(expert) + untrained_values(sizes.d, options),
       .kl = kl.held_out(cache, [&](auto& tape, const auto& x) { return expert.forward(tape, x); }),
       .kl_without = kl.held_out(cache, [](auto& /*tape*/, const auto& x) { return x; })}};
}

}  // namespace detail

/// Replaces the blocks of the model in a folder by experts that are trained on ids [sequences,
/// time], with one layer in memory at a time, and writes the result to `out`. The same call resumes
/// a run that was killed. All ranks of `world` call it.
template <class B, class T>
ModelResult distill_model(const std::filesystem::path& folder, const HostIds& ids,
                          const std::filesystem::path& out, const DistillModelOptions& options,
                          const JobCallbacks& callbacks = {}, const Communicator& world = {}) {
  const Bf16Products products(!options.exact);
  detail::ModelJob<B, T> job("distill", LayerSource<B, T>(folder), detail::JobText::of(ids), out,
                             options.layers, options.job, callbacks, world);
  const DistillOptions each = detail::for_one_layer(options, job.sizes().training, dtype_of<T>);
  const auto sizes_of = [&](Index layer) {
    return detail::sizes_for(job.teacher().options().n_embd, job.sizes().of(layer).block_parameters,
                             options.keep, each);
  };

  detail::Method method{.settings = detail::settings_of(each, dtype_of<T>),
                        .survey_tokens = options.survey_tokens,
                        .seed = options.seed,
                        .needs_openings = true};
  for (const char* unused : {"--baseline", "--chunk", "--base-only", "--budget"})
    method.settings.erase(unused);
  method.settings["--keep"] = options.keep ? Record(*options.keep).dump() : "none";
  method.settings["--form"] = to_string(options.form);
  method.settings["--exact"] = options.exact ? "on" : "off";
  for (const Index layer : job.sizes().chosen) {
    method.students[layer] = detail::planned_expert<B, T>(
        sizes_of(layer), each, job.sizes().training, options.job.checkpoint_every);
  }
  method.fit = [&](Index layer, const Cache& cache, const Tensor<EigenCpu, float>& sensitivity,
                   const std::filesystem::path& work, const TrainCallbacks& training) {
    DistillOptions own = each;
    own.seed += static_cast<std::uint64_t>(layer);
    const RunFolder run(work, {options.job.checkpoint_every, true}, {});
    return detail::fit_expert<B, T>(sizes_of(layer), cache, sensitivity, own,
                                    {detail::concat("layer ", layer), &run, training});
  };
  return job.run(method);
}

}  // namespace hyperexpert
