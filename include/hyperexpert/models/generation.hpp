#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "hyperexpert/models/kv_cache.hpp"
#include "hyperexpert/models/sampler.hpp"

namespace hyperexpert::detail {

inline void check_prompt(std::span<const std::int32_t> tokens, Index vocab_size,
                         const char* who = "generate") {
  require(!tokens.empty(), who, ": the prompt is empty; it needs at least one token");
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    require(tokens[i] >= 0 && tokens[i] < vocab_size, who, ": the id ", tokens[i], " at position ",
            i, " is outside [0, ", vocab_size, ")");
  }
}

/// Adds new tokens to each text. `unseen` is what the model has yet to read of them, as rows of one
/// length, and next_logits(unseen) gives a row of logits for each.
template <class NextLogits>
void extend(std::span<std::vector<std::int32_t>> texts, std::span<const std::int32_t> unseen,
            const GenerateOptions& options, Rng& rng, std::span<const Index> end_ids,
            const NextLogits& next_logits) {
  require(options.max_new_tokens >= 0, "generate: max_new_tokens must not be negative, but is ",
          options.max_new_tokens);
  Sampler sample(options);
  std::vector<std::int32_t> latest(
      texts.size());  // an ended text's stays, and its logits go unread
  std::vector<bool> ended(texts.size());
  const auto any_left = [&] { return std::find(ended.begin(), ended.end(), false) != ended.end(); };
  for (Index count = 0; count < options.max_new_tokens && any_left(); ++count) {
    const std::span logits(next_logits(count == 0 ? unseen : latest));
    const std::size_t classes = logits.size() / texts.size();
    for (std::size_t i = 0; i < texts.size(); ++i) {
      if (ended[i]) continue;
      latest[i] = sample(logits.subspan(i * classes, classes), rng);
      texts[i].push_back(latest[i]);
      const bool is_end = std::find(end_ids.begin(), end_ids.end(), latest[i]) != end_ids.end();
      ended[i] = !options.on_token.notify(static_cast<Index>(i), latest[i]) ||
                 (options.stop_at_end && is_end);
    }
  }
}

/// The prompt and its new tokens. What the cache holds of the prompt's start is not computed again.
template <class Model, class B, class T>
std::vector<std::int32_t> generate(const Model& model, const std::vector<std::int32_t>& prompt,
                                   const GenerateOptions& options, Rng& rng, KvCache<B, T>& cache,
                                   bool rewinds, std::span<const Index> end_ids = {}) {
  check_prompt(prompt, model.options().vocab_size);
  std::vector<std::int32_t> text = prompt;
  extend({&text, 1}, decoded(cache).resume(prompt, rewinds), options, rng, end_ids,
         [&](std::span<const std::int32_t> unseen) -> const std::vector<T>& {
           return model.next_logits(unseen, cache);
         });
  return text;
}

}  // namespace hyperexpert::detail
