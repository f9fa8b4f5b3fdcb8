#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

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

template <class Cache, class Model>
std::vector<std::int32_t> generate(const Model& model, std::vector<std::int32_t> text,
                                   const GenerateOptions& options, Rng& rng,
                                   std::span<const Index> end_ids = {}) {
  check_prompt(text, model.options().vocab_size);
  require(options.max_new_tokens >= 0, "generate: max_new_tokens must not be negative, but is ",
          options.max_new_tokens);
  Sampler sample(options);
  Cache cache;
  for (Index count = 0; count < options.max_new_tokens; ++count) {
    const auto unseen = std::span(text).last(count == 0 ? text.size() : 1);
    text.push_back(sample(model.next_logits(unseen, cache), rng));
    if (options.on_token) options.on_token(text.back());
    if (options.stop_at_end && std::count(end_ids.begin(), end_ids.end(), text.back()) > 0) break;
  }
  return text;
}

}  // namespace hyperexpert::detail
