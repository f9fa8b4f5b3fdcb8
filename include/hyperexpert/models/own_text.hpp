#pragma once

// Text to fit students on, where there is none: the model writes its own. Left alone, a small model
// writes about few things, so each text opens with tokens from anywhere in the vocabulary, and more
// of them turn up along the way.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "hyperexpert/models/decoder.hpp"
#include "hyperexpert/models/layouts.hpp"

namespace hyperexpert {

struct OwnTextOptions {
  Index tokens = 0;    // rounded up to whole sequences
  Index length = 128;  // of a sequence, up to the model's context
  Index batch = 96;    // the sequences written at a time, which share each read of the weights
  double temperature = 1;
  double surprises = 0.06;  // the share of the tokens that the model does not choose
  /// From `read_vocabulary`. With it, some texts are hard-wrapped, in lower case, or have spaces
  /// around their punctuation.
  std::vector<std::string> vocabulary{};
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
  // Real texts have words of their own, which recur. Each row gets three, by Zipf's law, since a
  // vocabulary lists its common tokens first.
  const auto own_word = [&, key = rng.next()](Index row) {
    const auto which = static_cast<std::uint64_t>(3 * row + rng.below(3));
    const double commonness = detail::unit_interval(detail::random_bits(key, which));
    return static_cast<std::int32_t>(static_cast<double>(sizes.vocab_size - 1) *
                                     std::pow(128, -commonness));
  };
  const auto next_token = [&](Index row, Index t, const T* logits) {
    const bool is_free = row % 4 == 0 && sizes.start_id >= 0;
    const Index opening = is_free || sizes.needs_start ? 1 : 0;
    if (t < opening) return static_cast<std::int32_t>(sizes.start_id);
    if (!is_free && t == opening) return surprise();
    if (!is_free && rng.uniform() < options.surprises)
      return rng.below(3) == 0 ? surprise() : own_word(row);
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

  const auto known =
      std::min(std::ssize(options.vocabulary), static_cast<std::ptrdiff_t>(sizes.vocab_size));
  const detail::Layouts layouts({options.vocabulary.begin(), options.vocabulary.begin() + known});
  for (Index row = 0; row < count; ++row)
    layouts.apply({text.data() + row * length, static_cast<std::size_t>(length)}, rng);
  return {{count, length}, text};
}

}  // namespace hyperexpert
