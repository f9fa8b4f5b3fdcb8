#pragma once

// Counts what a job will take, from the files' headers alone.

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "hyperexpert/walk/job_plan.hpp"
#include "hyperexpert/walk/method.hpp"
#include "hyperexpert/walk/walk.hpp"

namespace hyperexpert::detail {

/// What earlier runs have left to do.
struct JobState {
  std::vector<Index> own_layers;  // of this rank
  bool needs_text = true;
  bool needs_survey = true;
  double written_bytes = 0;
};

class JobSizes {
 public:
  ModelSizes model;
  std::vector<LayerSizes> layers;
  std::set<Index> chosen;
  Index held_out;  // tokens
  Index training;

  /// No `wanted` layers is all of them. `each` is the bytes of the scalar type.
  HX_COLD JobSizes(const ModelFolder& folder, const DecoderOptions& options,
                   const std::vector<Index>& wanted, const Shape& text, Index each, bool is_host,
                   int ranks)
      : model(folder, options),
        chosen(wanted.begin(), wanted.end()),
        held_out(WalkText::held_out_count(text) * text[1]),
        training(text.size() - held_out),
        d_(options.n_embd),
        head_(options.vocab_size * d_),
        ends_(head_ * (options.tied_head ? 1 : 2)),
        tile_(std::max(inference_tile, text[1])),
        each_(each),
        stored_each_(stored_types[static_cast<std::size_t>(folder.stored_kind())].bytes),
        is_host_(is_host),
        ranks_(ranks) {
    for (Index layer = 0; layer < std::ssize(options.layers); ++layer) {
      layers.emplace_back(folder, options, layer, text[1]);
      if (wanted.empty()) chosen.insert(layer);
    }
  }

  const LayerSizes& of(Index layer) const { return layers[static_cast<std::size_t>(layer)]; }

  /// A token's multiply-adds in the teacher's layer. The head is layer `depth`.
  double teacher_work(Index layer) const {
    return layer < depth() ? of(layer).attention_work + of(layer).block_work : real(head_);
  }

  /// The same in both streams of the walk.
  double walk_work(const Method& method, Index layer) const {
    if (layer == depth() || ranks_ > 1) return teacher_work(layer);
    const double block = chosen.contains(layer) ? method.students.at(layer).token_work : 0;
    if (layer <= *chosen.begin()) return teacher_work(layer) + block;
    return teacher_work(layer) + of(layer).attention_work +
           (chosen.contains(layer) ? block : of(layer).block_work);
  }

  /// On disk, if they are small beside the streams. With less text they are soon measured again.
  bool keeps_sensitivities() const {
    return sensitivities_bytes() <= real((training + held_out) * d_);
  }

  /// `neighbours` is the number of ranks that share this machine.
  HX_COLD JobPlan plan(const Method& method, const Cost& text, const JobState& state,
                       std::optional<double> stream_memory, int neighbours) const {
    JobPlan plan{model.parameters, model.parameters, model.bytes};
    double fitting = 0;
    double checkpoint = 0;
    for (const auto& [layer, student] : method.students) {
      plan.parameters += student.parameters - of(layer).block_parameters;
      plan.model += real((student.parameters - of(layer).block_parameters) * stored_each_);
      fitting = std::max(fitting, student.fitting.memory);
      checkpoint = std::max(checkpoint, student.checkpoint);
    }

    // An untaped call's scratch stays with its thread, and a tape needs about twice as much.
    Index weights = ends_;
    double scratch = 0;
    for (const LayerSizes& layer : layers) {
      weights = std::max(weights, layer.parameters);
      scratch =
          std::max(scratch, real(tile_ * each_) * (layer.block_work / real(d_) + real(8 * d_)));
    }
    plan.device_memory = std::max({real(weights * each_) + 3 * scratch, fitting + scratch,
                                   state.needs_text ? text.memory : 0});
    plan.host_memory = sensitivities_memory(surveyed(method), d_, depth() - *chosen.begin()) +
                       3 * sizeof(std::int32_t) * real(training + held_out);

    plan.streams = stream_bytes(training, held_out, d_, each_);
    const double spare = static_cast<double>(EigenCpu::total_memory()) / neighbours -
                         plan.host_memory - (is_host_ ? plan.device_memory : 0);
    plan.streams_in_memory = plan.streams <= stream_memory.value_or(std::min(
                                                 default_stream_memory() / neighbours, spare));
    if (plan.streams_in_memory) plan.host_memory += plan.streams;
    // A checkpoint lies beside the one before it until it is whole.
    const double work_files = 2 * checkpoint + (plan.streams_in_memory ? 0 : plan.streams);
    plan.disk = std::max(plan.model - state.written_bytes, 0.0) + ranks_ * work_files +
                (keeps_sensitivities() ? sensitivities_bytes() : 0);
    count_work(plan, method, state);
    plan.multiply_adds += state.needs_text ? text.multiply_adds : 0;
    return plan;
  }

 private:
  static double real(Index count) { return static_cast<double>(count); }
  Index depth() const { return std::ssize(layers); }
  Index surveyed(const Method& method) const { return std::min(method.survey_tokens, training); }
  double sensitivities_bytes() const { return real(std::ssize(chosen) * d_ * d_) * sizeof(float); }

  /// Streams in memory do not outlast a run, so the next takes them through the finished layers.
  void count_work(JobPlan& plan, const Method& method, const JobState& state) const {
    const std::vector<Index>& own = state.own_layers;
    const Index last = own.empty() ? *chosen.rbegin() : own.back();
    const bool starts_over = plan.streams_in_memory || state.written_bytes == 0;
    const Index first = starts_over ? 0 : own.empty() ? last : own.front();
    if (own.size() == chosen.size()) plan.multiply_adds += method.preparing_work;
    for (Index layer = 0; layer <= depth(); ++layer) {
      const Index times = layer == depth() ? 2 : layer > *chosen.begin() ? 3 : 1;
      if (state.needs_survey)
        plan.multiply_adds += real(times * surveyed(method)) * teacher_work(layer);
      if (layer < first) continue;
      const Index tokens =
          layer == depth() ? 4 * held_out : held_out + (layer <= last ? training : 0);
      plan.multiply_adds += real(tokens) * walk_work(method, layer);
      if (!plan.streams_in_memory && layer <= last) plan.traffic += 4 * plan.streams;
    }
    for (const Index layer : own)
      plan.multiply_adds += method.students.at(layer).fitting.multiply_adds;
    plan.traffic += (state.needs_survey ? 3 : 1) * model.bytes + plan.model;
  }

  Index d_;
  Index head_;
  Index ends_;
  Index tile_;
  Index each_;
  Index stored_each_;
  bool is_host_;
  int ranks_;
};

}  // namespace hyperexpert::detail
