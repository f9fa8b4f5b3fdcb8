#pragma once

// Text to fit students on, where there is none: the model writes its own. Left alone, a small model
// writes about few things, so each text opens with tokens from anywhere in the vocabulary, and more
// of them turn up along the way.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "hyperexpert/models/decoder.hpp"

namespace hyperexpert {

struct OwnTextOptions {
  Index tokens = 0;    // rounded up to whole sequences
  Index length = 128;  // of a sequence, up to the model's context
  Index batch = 96;    // the sequences written at a time, which share each read of the weights
  double temperature = 1;
  double surprises = 0.02;  // the share of the tokens that are drawn from the whole vocabulary
  std::function<void(Index written, Index all)> on_batch{};
};

/// Ids [sequences, length]. Every fourth sequence opens with the model's start token alone, which
/// leads a chat model into a chat. So that each text goes on, a surprise takes the place of its
/// end.
template <class B, class T>
Tensor<B, std::int32_t> own_text(const Decoder<B, T>& model, const OwnTextOptions& options,
                                 Rng& rng) {
  const DecoderOptions& sizes = model.options();
  detail::require_positive("own_text", "tokens", options.tokens);
  detail::require_positive("own_text", "length", options.length);
  detail::require_positive("own_text", "batch", options.batch);
  detail::require_fraction("own_text", "surprises", options.surprises);
  const Index length = sizes.context > 0 ? std::min(options.length, sizes.context) : options.length;
  const Index count = detail::ceil_div(options.tokens, length);
  const Index batch = detail::ceil_div(count, detail::ceil_div(count, options.batch));

  Sampler sample({.temperature = options.temperature, .top_k = 0});
  const auto surprise = [&] { return static_cast<std::int32_t>(rng.below(sizes.vocab_size)); };
  const auto next_token = [&](Index row, Index t, const T* logits) {
    const bool is_free = row % 4 == 0 && sizes.start_id >= 0;
    const Index opening = is_free || sizes.needs_start ? 1 : 0;
    if (t < opening) return static_cast<std::int32_t>(sizes.start_id);
    if (!is_free && (t <= opening || rng.uniform() < options.surprises)) return surprise();
    const std::int32_t token =
        sample(std::span(logits, static_cast<std::size_t>(sizes.vocab_size)), rng);
    const bool ends = std::count(sizes.end_ids.begin(), sizes.end_ids.end(), token) > 0;
    return ends && !is_free ? surprise() : token;
  };

  std::vector<std::int32_t> text(static_cast<std::size_t>(count * length));
  DecoderCache<B, T> cache;
  for (Index first = 0; first < count; first += batch) {
    const Index rows = std::min(batch, count - first);
    std::vector<std::int32_t> last(static_cast<std::size_t>(rows));
    cache.clear();
    for (Index t = 0; t < length; ++t) {
      const T* logits = t > 0 ? model.next_logits(last, cache, rows).data() : nullptr;
      for (Index row = first; std::int32_t& token : last) {
        token = next_token(row, t, t > 0 ? logits + (row - first) * sizes.vocab_size : nullptr);
        text[static_cast<std::size_t>(row++ * length + t)] = token;
      }
    }
    if (options.on_batch) options.on_batch((first + rows) * length, count * length);
  }
  return {{count, length}, text};
}

}  // namespace hyperexpert
