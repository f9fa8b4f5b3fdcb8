#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "hyperexpert/models/generation.hpp"
#include "hyperexpert/models/micro_deepseek_options.hpp"
#include "hyperexpert/nn/moe_block.hpp"

namespace hyperexpert {

/// What decoding one sequence with one MicroDeepSeek has computed so far. It belongs to the caller,
/// so several threads can decode with one model.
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

}  // namespace hyperexpert
