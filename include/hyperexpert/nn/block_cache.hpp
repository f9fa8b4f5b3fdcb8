#pragma once

#include "hyperexpert/nn/attention_cache.hpp"
#include "hyperexpert/nn/expert_cache.hpp"

namespace hyperexpert {

/// What decoding keeps of one transformer layer.
template <class B, class T>
struct BlockCache {
  AttentionCache<B, T> attention{};
  ExpertCache<B, T> expert{};

  void clear() {
    attention.clear();
    expert.clear();
  }
};

}  // namespace hyperexpert
