#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "hyperexpert/models/micro_deepseek_options.hpp"
#include "hyperexpert/models/sampler.hpp"
#include "hyperexpert/nn/moe_block.hpp"

namespace hyperexpert {
namespace detail {

inline void check_prompt(std::span<const std::int32_t> tokens, Index vocab_size) {
  require(!tokens.empty(), "generate: the prompt is empty; it needs at least one token");
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    require(tokens[i] >= 0 && tokens[i] < vocab_size, "generate: the id ", tokens[i],
            " at position ", i, " is outside [0, ", vocab_size, ")");
  }
}

}  // namespace detail

/// What decoding one sequence with one model has computed so far. It belongs to the caller, so
/// several threads can decode with one model.
template <class B, class T>
class KvCache : detail::MoveOnly {
 public:
  /// Starts another sequence, in the same memory.
  void clear() {
    window_.clear();
    computed_ = 0;
  }

 private:
  template <class, class>
  friend class MicroDeepSeek;

  /// The first position that the model has to compute, and the ids from there on. Positions are
  /// absolute, so once the window slides every key changes, and all are computed again.
  std::pair<Index, Variable<B, std::int32_t>> advance(Recorder<B>& tape,
                                                      const MicroDeepSeekOptions& model,
                                                      std::span<const std::int32_t> tokens) {
    detail::check_prompt(tokens, model.vocab_size);
    const Shape sizes{model.n_layer, model.block_size, model.n_embd};
    if (std::exchange(sizes_, sizes) != sizes) {
      layers_ = std::vector<BlockCache<B, T>>(static_cast<std::size_t>(model.n_layer));
      computed_ = 0;
    }
    window_.insert(window_.end(), tokens.begin(), tokens.end());
    if (std::ssize(window_) > model.block_size) {
      window_.erase(window_.begin(), window_.end() - model.block_size);
      computed_ = 0;
    }
    for (auto& layer : layers_) {
      if (computed_ > 0) break;
      layer.attention.clear();
      layer.expert.clear();
    }

    const auto ids = output<std::int32_t>(tape, {std::ssize(window_) - computed_});
    B::upload(ids.mutable_data(), window_.data() + computed_,
              detail::bytes_of<std::int32_t>(ids.size()));
    // Until `finish`, so that a call that throws leaves no layer ahead of the others.
    return {std::exchange(computed_, 0), ids};
  }

  const std::vector<T>& finish(const Variable<B, T>& logits) {
    logits_.resize(static_cast<std::size_t>(logits.size()));
    B::download(logits_.data(), logits.data(), detail::bytes_of<T>(logits.size()));
    computed_ = std::ssize(window_);
    return logits_;
  }

  std::vector<std::int32_t> window_;
  Index computed_ = 0;
  Shape sizes_;
  std::vector<BlockCache<B, T>> layers_;
  std::vector<T> logits_;
};

namespace detail {

template <class B, class T, class Model>
std::vector<std::int32_t> generate(const Model& model, std::vector<std::int32_t> text,
                                   const GenerateOptions& options, Rng& rng) {
  check_prompt(text, model.options().vocab_size);
  require(options.max_new_tokens >= 0, "generate: max_new_tokens must not be negative, but is ",
          options.max_new_tokens);
  Sampler sample(options);
  KvCache<B, T> cache;
  for (Index count = 0; count < options.max_new_tokens; ++count) {
    const auto unseen = std::span(text).last(count == 0 ? text.size() : 1);
    text.push_back(sample(model.next_logits(unseen, cache), rng));
    if (options.on_token) options.on_token(text.back());
  }
  return text;
}

}  // namespace detail
}  // namespace hyperexpert
