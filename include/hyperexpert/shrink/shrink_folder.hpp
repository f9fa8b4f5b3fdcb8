#pragma once

// The same method from one model's folder to another, with one layer in memory at a time.

#include <algorithm>
#include <filesystem>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "hyperexpert/models/own_text.hpp"
#include "hyperexpert/pretrained/token_ids.hpp"
#include "hyperexpert/shrink/shrink_model.hpp"
#include "hyperexpert/shrink/within_budget.hpp"
#include "hyperexpert/walk/model_job.hpp"

namespace hyperexpert {
namespace detail {

/// Writing needs the whole model in memory.
template <class B, class T>
JobText written_text(const LayerSource<B, T>& teacher, const ShrinkOptions& options,
                     std::function<void(double multiply_adds)> on_work) {
  require(options.tokens > 0 && options.tokens <= Index{1} << 40,
          "shrink: `tokens` must be from 1 to 2^40, but is ", options.tokens);
  const DecoderOptions& sizes = teacher.options();
  OwnTextOptions own{.tokens = options.tokens};
  if (sizes.context > 0) own.length = std::min(own.length, sizes.context);
  const Shape shape{ceil_div(own.tokens, own.length), own.length};
  Cost cost{static_cast<double>(ModelSizes(*teacher.folder(), sizes).parameters) * sizeof(T)};
  require_memory<B>("without `ids` the model writes its own text, for which all of it",
                    cost.memory);
  auto token_work = static_cast<double>(sizes.vocab_size * sizes.n_embd);
  for (Index layer = 0; layer < teacher.depth(); ++layer) {
    const LayerSizes one(*teacher.folder(), sizes, layer, own.length);
    const auto& heads = sizes.layers[static_cast<std::size_t>(layer)].attention;
    token_work += one.attention_work + one.block_work;
    cost.memory += static_cast<double>(2 * std::min(own.batch, shape[0]) * own.length *
                                       heads.n_key_head * heads.rope.head_dim) *
                   sizeof(T);
  }
  token_work *= 2;  // a few rows at a time are about half as fast as many
  cost.multiply_adds = token_work * static_cast<double>(shape.size());
  const auto write = [=, folder = teacher.folder()->path, seed = options.seed]() mutable {
    Index before = 0;
    own.vocabulary = read_vocabulary(folder);
    own.on_batch = [&](Index written, Index /*all*/) {
      on_work(token_work * static_cast<double>(written - std::exchange(before, written)));
    };
    Rng rng(seed);
    return copy_to<EigenCpu>(own_text(load_decoder<B, T>(folder), own, rng));
  };
  return {shape, concat(shape, " of the model's own"), write, cost};
}

/// Before the budget is shared, each layer counts with an even share.
HX_COLD PlannedStudent planned_block(const LayerSizes& layer, Index d, Index tokens, double keep,
                                     double passes, double each) {
  const auto real = [](Index count) { return static_cast<double>(count); };
  double grams = 0;
  double choosing = 0;
  double widest = 0;
  for (const Index width : layer.widths) {
    const double w = real(width);
    grams += w * w;
    choosing += w * (2 * w * w + 2 * w * real(d) + real(d * d));
    widest = std::max(widest, w);
  }
  const double student = keep * real(layer.block_parameters);
  const double measuring = 8 * grams + 16 * widest * (widest + real(d)) + student * each;
  const double training = student * (16 + each) + real(Index{128} << 20);
  const double token_work = layer.block_work * (1 + widest / real(6 * d)) +
                            passes * (3 * keep * layer.block_work + real(d * d));
  return {static_cast<Index>(student),
          {real(layer.parameters) * each + std::max(measuring, training),
           real(tokens) * token_work + choosing},
          keep * layer.block_work};
}

/// Whether one config can describe them all.
HX_COLD bool are_even(const ModelWidths& all) {
  std::set<Index> bases;
  std::set<Index> experts;
  for (const auto& [layer, widths] : all) {
    if (widths.front() > 0) bases.insert(widths.front());
    experts.insert(widths.begin() + 1, widths.end());
  }
  return bases.size() <= 1 && experts.size() <= 1;
}

}  // namespace detail

/// Shrinks the model in a folder, and writes the result to `out`, in the teacher's dtype. It is
/// fitted on ids [sequences, time] or, with none, on text that the model writes. The same call
/// resumes a run that was killed, after its last whole layer.
template <class B, class T>
ModelResult shrink(const std::filesystem::path& folder, const std::optional<HostIds>& ids,
                   const std::filesystem::path& out, const ShrinkOptions& options,
                   const JobCallbacks& callbacks = {}) {
  const Bf16Products products(!options.exact);
  const LayerSource<B, T> teacher(folder);
  std::optional<detail::ModelJob<B, T>> job;
  const auto writing = [&](double work) { job->advance("writing text", work); };
  job.emplace("shrink", teacher,
              ids ? detail::JobText::of(*ids) : detail::written_text(teacher, options, writing),
              out, options.layers, options.job, callbacks);
  const detail::JobSizes& sizes = job->sizes();
  ModelWidths full;
  for (const Index layer : sizes.chosen) {
    full[layer] = sizes.of(layer).widths;
    require(!full[layer].empty(), "shrink: layer ", layer,
            " holds a hyper-expert, which has no neurons to choose from; leave it out of `layers`");
  }
  detail::check_shrinking(full, teacher.depth(), options);
  const double passes = detail::passes_for(options, full, sizes.training);
  ModelWidths plan = options.portable ? even_widths(full, options.keep) : ModelWidths{};

  detail::Method method{.settings = {{"--keep", Record(options.keep).dump()},
                                     {"--portable", options.portable ? "on" : "off"},
                                     {"--passes", Record(passes).dump()},
                                     {"--seed", std::to_string(options.seed)},
                                     {"--exact", options.exact ? "on" : "off"}},
                        .survey_tokens = options.survey_tokens,
                        .seed = options.seed,
                        .has_even_widths = options.portable && detail::are_even(plan)};
  const auto planned = [&](Index layer, Index tokens, double times) {
    return detail::planned_block(sizes.of(layer), teacher.options().n_embd, tokens, options.keep,
                                 times, sizeof(T));
  };
  const Index surveyed = std::min(options.survey_tokens, sizes.training);
  const auto budget_work = [&](Index layer) {
    return sizes.chosen.contains(layer) ? planned(layer, surveyed, 0).fitting.multiply_adds : 0;
  };
  for (const Index layer : sizes.chosen)
    method.students[layer] = planned(layer, sizes.training, passes);
  for (Index layer = 0; layer <= *sizes.chosen.rbegin() && !options.portable; ++layer)
    method.preparing_work +=
        budget_work(layer) + static_cast<double>(surveyed) * sizes.teacher_work(layer);

  method.prepare = [&](const HostIds& sample, const detail::Sensitivities& sensitivities) {
    if (options.portable) return;
    const std::filesystem::path file = job->work() / "widths.json";
    for (const Record& kept : read_metrics(file)) plan = kept.at("widths").get<ModelWidths>();
    if (!plan.empty()) return;
    const auto on_piece = [&](Index layer, Index tokens) {
      job->advance("sharing the budget", static_cast<double>(tokens) *
                                             (sizes.teacher_work(layer) +
                                              budget_work(layer) / static_cast<double>(surveyed)));
    };
    plan = budgeted_widths(full, options.keep, teacher, sample, sensitivities, on_piece);
    detail::write_file(file, Record{{"widths", plan}}.dump() + '\n');
  };
  method.fit = [&](Index layer, const Cache& cache, const Tensor<EigenCpu, float>& sensitivity,
                   const std::filesystem::path& /*work*/, const TrainCallbacks& training) {
    const auto step_or_stop = [&](Index step, double loss) {
      training.on_step(step, loss);
      if (training.should_stop()) throw Stopped();
    };
    ShrunkLayer done{layer, plan.at(layer)};
    const HyperBlock<B, T> student =
        detail::shrunk_block(*teacher.layer(layer)->block(), cache, sensitivity, passes, options,
                             done, {training.on_start, step_or_stop, training.on_note});
    if (options.on_layer) options.on_layer(done);
    return detail::FittedLayer{{detail::by_name(detail::StateDict(student)), student.form, {}},
                               {.parameters = detail::count_values(student.tensors()),
                                .kl = done.kl.after,
                                .kl_without = done.kl.without}};
  };
  return job->run(method);
}

}  // namespace hyperexpert
