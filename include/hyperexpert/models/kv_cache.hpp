#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "hyperexpert/nn/block_cache.hpp"

namespace hyperexpert {
namespace detail {

/// What is in a KvCache.
template <class B, class T>
struct Decoded {
  std::vector<BlockCache<B, T>> layers;
  std::vector<std::int32_t> text;  // all tokens so far, if there is one sequence
  std::vector<Index> padding;      // the filler before each of several prompts, if any
  std::vector<T> logits;

  void clear() {
    for (auto& layer : layers) layer.clear();
    text.clear();
    padding.clear();
  }

  /// Whether the first `length` tokens are in every layer, and no others.
  bool holds(Index length) const {
    return std::all_of(layers.begin(), layers.end(),
                       [&](const auto& layer) { return layer.attention.length() == length; });
  }

  /// Keeps what it can of the start of `wanted`, but never its last token, whose logits are needed.
  /// Returns the rest. `rewinds` says that attention is all that the layers remember.
  std::span<const std::int32_t> resume(std::span<const std::int32_t> wanted, bool rewinds) {
    const auto end =
        std::mismatch(text.begin(), text.end(), wanted.begin(), wanted.end() - 1).first;
    const Index shared = end - text.begin();
    const auto rewind = [&](auto& layer) { return layer.attention.rewind(shared); };
    const bool usable =
        rewinds ? std::all_of(layers.begin(), layers.end(), rewind) : end == text.end();
    text.erase(end, text.end());
    if (!usable || shared == 0) clear();
    return wanted.subspan(text.size());
  }

  const std::vector<T>& fetch_logits(const T* from, Index count) {
    logits.resize(static_cast<std::size_t>(count));
    B::download(logits.data(), from, bytes_of<T>(count));
    return logits;
  }
};

}  // namespace detail

/// What decoding with one model has computed so far. It belongs to the caller, so several threads
/// can decode with one model. Clear it when the model's weights change.
template <class B, class T>
class KvCache : detail::MoveOnly {
 public:
  /// Starts other sequences, in the same memory.
  void clear() { decoded_.clear(); }

  /// For the models.
  friend detail::Decoded<B, T>& decoded(KvCache& cache) { return cache.decoded_; }

 private:
  detail::Decoded<B, T> decoded_;
};

template <class B, class T>
using DecoderCache = KvCache<B, T>;

}  // namespace hyperexpert
