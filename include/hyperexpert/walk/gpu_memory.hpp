#pragma once

// The most that a job over a model's folder holds on a GPU, where the hidden states stay on the
// host and the back end has buffers of its own.

#include <algorithm>

#include "hyperexpert/walk/job_sizes.hpp"

namespace hyperexpert::detail {

/// In bytes, for ids of the shape `text`.
template <class B, class T>
double gpu_memory(const JobSizes& sizes, const DecoderOptions& model, const Shape& text,
                  const Method& method) {
  const auto real = [](Index count) { return static_cast<double>(count); };
  constexpr Index each = sizeof(T);
  constexpr Index wide = sizeof(Wide<T>);
  const Index d = model.n_embd;
  const Index time = text[1];
  const Index piece = std::min(round_up(inference_tile, time), sizes.training);
  const Index surveyed = std::min(round_up(method.survey_tokens, time), sizes.training);
  const Index taped = std::min(piece, surveyed);

  // The largest of each over the layers.
  Index weights = model.vocab_size * d * (model.tied_head ? 1 : 2);
  double values = 0;  // that a token's forward pass makes
  double attention = 0;
  for (Index layer = 0; const LayerSizes& own : sizes.layers) {
    const auto& heads = model.layers[static_cast<std::size_t>(layer++)].attention;
    const Index head_dim = heads.rope.head_dim > 0 ? heads.rope.head_dim : d / heads.n_head;
    const Index group = heads.n_key_head > 0 ? heads.n_head / heads.n_key_head : 1;
    weights = std::max(weights, own.parameters);
    values = std::max(values, own.block_work / real(d) + real((8 + 2 * own.routes) * d) +
                                  real(4 * (heads.n_head + heads.n_head / group) * head_dim));
    const Attention<T> op{piece / time, heads.n_head, head_dim, time, time,  nullptr,     nullptr,
                          nullptr,      nullptr,      nullptr,  {},   group, heads.window};
    attention = std::max(attention, real(Kernel<AttentionGradient<T>, B>::scratch_bytes(op)));
  }
  const auto logits = [&](Index rows) {
    return real(std::min(rows, head_chunk<B>({}, model.vocab_size, d, false)) * model.vocab_size);
  };
  const auto arena = [](double bytes) { return std::max(bytes, double{smallest_arena_block}); };

  const Index largest_upload =
      std::max({std::min(weights, piece_elements) * each, piece * d * each, d * d * each,
                std::min<Index>(512, sizes.training) * d * Index{sizeof(float)}});
  const double always = real(B::own_memory(largest_upload)) + attention;

  const double survey =
      real(weights * each + (surveyed + 2 * taped) * d * each + 2 * d * d * wide) +
      arena(2 * real(taped * each) * values + logits(taped) * (wide + each));

  double fitting = 0;
  double kept = 0;
  for (const auto& [layer, student] : method.students) {
    fitting = std::max(fitting, student.fitting.memory + real(d * d * each));
    kept = std::max(kept, student.kept_memory);
  }
  const double walking = real(weights * each + 2 * piece * d * each);
  const double measuring = 2 * logits(std::min(piece, sizes.held_out)) * wide;
  const double later =
      kept + arena(real(piece * each) * values) + std::max(fitting, walking + measuring);
  return always + std::max(survey, later);
}

}  // namespace hyperexpert::detail
