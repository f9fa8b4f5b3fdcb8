#pragma once

#include <cstdint>

#include "hyperexpert/nn/layer.hpp"
#include "hyperexpert/ops/embedding.hpp"

namespace hyperexpert {

struct EmbeddingOptions {
  Index num_embeddings = 0;
  Index embedding_dim = 0;
  Index padding_idx = -1;  // an id whose entry gets no gradient here
};

/// y[..., :] = weight[ids[...], :]
template <class B, class T>
class Embedding : public Layer<Embedding<B, T>, B, std::int32_t> {
  static_assert(detail::check_layer_types<B, T>());

 public:
  static constexpr std::size_t tape_nodes = 1;

  Parameter<B, T> weight;  // [num_embeddings, embedding_dim]

  Embedding(const EmbeddingOptions& options, Rng& rng)
      : weight(randn<B, T>(
            {detail::require_positive("Embedding", "num_embeddings", options.num_embeddings),
             detail::require_positive("Embedding", "embedding_dim", options.embedding_dim)},
            rng, detail::initial_deviation)),
        padding_idx_(options.padding_idx) {}

  /// Trains this table itself.
  explicit Embedding(const Tensor<B, T>& table, Index padding_idx = -1)
      : weight(table), padding_idx_(padding_idx) {}

  Variable<B, T> forward(Recorder<B>& tape, const Variable<B, std::int32_t>& ids) const {
    return embedding(tape, ids, weight, padding_idx_);
  }

  void visit(auto&& member) const { member("weight", weight); }

 private:
  Index padding_idx_;
};

}  // namespace hyperexpert
