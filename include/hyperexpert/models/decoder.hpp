#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "hyperexpert/models/capture.hpp"
#include "hyperexpert/models/decoder_options.hpp"
#include "hyperexpert/models/decoding.hpp"
#include "hyperexpert/models/packing.hpp"
#include "hyperexpert/nn/embedding.hpp"
#include "hyperexpert/ops/head_loss.hpp"

namespace hyperexpert {
namespace detail {

struct ModelFolder;

}  // namespace detail

/// A pre-norm decoder over ids [batch, time], in the shape of Llama, Qwen, granite or Gemma.
/// `load_decoder` builds one from a Hugging Face folder. Train it on a GrowingTape.
template <class B, class T>
class Decoder : detail::MoveOnly {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;
  using Ids = Tensor<B, std::int32_t>;
  DecoderOptions options_;
  bool recomputes_ = false;

 public:
  Embedding<B, T> embed_tokens;
  std::vector<DecoderLayer<B, T>> layers;
  RMSNorm<B, T> norm;
  std::optional<Linear<B, T>> lm_head;  // none if it is tied

  /// The folder that it was loaded from, which `save_decoder` needs.
  std::shared_ptr<const detail::ModelFolder> origin;

  /// A frame to load weights into: its matrices are not filled, and it has no layers yet.
  explicit Decoder(DecoderOptions options)
      : options_(std::move(options)),
        embed_tokens(Tensor<B, T>::uninitialized({options_.vocab_size, options_.n_embd}),
                     options_.padding_id),
        norm({options_.n_embd, options_.eps, options_.norm_offset}) {
    if (!options_.tied_head)
      lm_head.emplace(Tensor<B, T>::uninitialized(embed_tokens.weight.shape()), std::nullopt);
  }

  const DecoderOptions& options() const { return options_; }
  Index depth() const { return std::ssize(layers); }

  /// With this on, a tape keeps only each layer's input, and `backward` runs the layer again. The
  /// model must live until then.
  void set_recompute(bool recomputes) { recomputes_ = recomputes; }

  /// The logits, on a tape.
  Prediction<B, T> operator()(Recorder<B>& tape, const Ids& ids) const {
    Prediction<B, T> out;
    out.logits = linear(tape, hidden(tape, ids), head());
    if (options_.logit_cap > 0) out.logits = soft_cap(tape, out.logits, options_.logit_cap);
    return out;
  }

  /// The mean cross-entropy, and no logits: they exist a chunk at a time. targets[batch, time] are
  /// the next tokens, or `ignore_index`.
  Prediction<B, T> operator()(Recorder<B>& tape, const Ids& ids, const Ids& targets) const {
    check_targets(ids, targets);
    Prediction<B, T> out;
    out.loss = out.cross_entropy = head_cross_entropy(tape, hidden(tape, ids), targets);
    return out;
  }

  /// The same for packed examples, which do not see each other. `loss` is the row's share of it.
  Prediction<B, T> operator()(Recorder<B>& tape, const PackedRow<B>& row) const {
    check_targets(row.ids, row.targets);
    Prediction<B, T> out;
    out.cross_entropy =
        head_cross_entropy(tape, hidden(tape, row.ids, tape.use(row.positions)), row.targets);
    out.loss = scale(tape, out.cross_entropy, row.share);
    return out;
  }

  /// The mean KL from a teacher with this model's head, given that teacher's hidden(ids).
  Variable<B, Wide<T>> kl_divergence(Recorder<B>& tape, const Ids& ids,
                                     const Tensor<B, T>& teacher_hidden) const {
    return head_divergence(tape, hidden(tape, ids), teacher_hidden);
  }

  /// Inference.
  Prediction<B, T, Tensor> operator()(const Ids& ids) const {
    Prediction<B, T, Tensor> out;
    const Tensor<B, T> x = hidden(ids);
    out.logits = Tensor<B, T>::uninitialized(ids.shape().appended(options_.vocab_size));
    detail::write_logits(*this, x.data(), ids.size(), out.logits.mutable_data());
    return out;
  }

  Prediction<B, T, Tensor> operator()(const Ids& ids, const Ids& targets) const {
    check_targets(ids, targets);
    Prediction<B, T, Tensor> out;
    out.loss = out.cross_entropy = detail::untaped(hidden(ids), [&](auto& tape, const Value& x) {
      return head_cross_entropy(tape, x, targets);
    });
    return out;
  }

  Prediction<B, T, Tensor> operator()(const PackedRow<B>& row) const {
    Recorder<B>& tape = detail::inference_recorder<B>();
    const detail::Scope<B> scratch(tape);
    const Prediction<B, T> taped = (*this)(tape, row);
    Prediction<B, T, Tensor> out;
    out.loss = taped.loss.to_tensor();
    out.cross_entropy = taped.cross_entropy.to_tensor();
    return out;
  }

  Tensor<B, Wide<T>> kl_divergence(const Ids& ids, const Tensor<B, T>& teacher_hidden) const {
    return detail::untaped(hidden(ids), [&](auto& tape, const Value& x) {
      return head_divergence(tape, x, teacher_hidden);
    });
  }

  /// What the head reads, [batch, time, n_embd].
  Value hidden(Recorder<B>& tape, const Ids& ids, const Positions<B>& positions = {}) const;

  Tensor<B, T> hidden(const Ids& ids) const;

  /// The first layer's input, and from the last layer's output to what the head reads.
  Value embed(Recorder<B>& tape, const Variable<B, std::int32_t>& ids) const {
    return scaled(tape, embed_tokens(tape, ids), options_.embedding_multiplier);
  }
  Value finish(Recorder<B>& tape, const Value& h) const {
    return scaled(tape, norm(tape, h), options_.logit_multiplier);
  }

  /// [vocab_size, n_embd]
  const Parameter<B, T>& head() const { return lm_head ? lm_head->weight : embed_tokens.weight; }

  /// Adds tokens [sequences, time] to the cache's sequences, and returns the logits of each one's
  /// next token, end to end. The cache owns them.
  const std::vector<T>& next_logits(std::span<const std::int32_t> tokens, KvCache<B, T>& cache,
                                    Index sequences = 1) const;

  /// The prompt, and then the new tokens, up to and with an end token.
  std::vector<std::int32_t> generate(const std::vector<std::int32_t>& prompt,
                                     const GenerateOptions& options, Rng& rng) const {
    KvCache<B, T> cache;
    return generate(prompt, options, rng, cache);
  }

  /// The same, for a conversation: give all of it each turn. As far as it starts as the cache's
  /// text does, it is not computed again.
  std::vector<std::int32_t> generate(const std::vector<std::int32_t>& prompt,
                                     const GenerateOptions& options, Rng& rng,
                                     KvCache<B, T>& cache) const {
    return detail::generate(*this, prompt, options, rng, cache, true, end_ids(options));
  }

  /// The same for prompts of any lengths, which share each step's reading of the weights.
  std::vector<std::vector<std::int32_t>> generate_batch(
      const std::vector<std::vector<std::int32_t>>& prompts, const GenerateOptions& options,
      Rng& rng) const {
    return detail::generate_batch(*this, prompts, options, rng, end_ids(options));
  }

  /// A layer's feed-forward block, norm and residual included, or the student of type S in its
  /// place.
  template <class S = HyperBlock<B, T>>
  const S& block(Index layer) const {
    const S* found = layers[checked("block", layer)].template block<S>();
    require(found != nullptr, "block: layer ", layer,
            " holds a student of another type; name that one, as in model.block<Mine>(layer)");
    return *found;
  }

  /// X and Y of one layer's block. The later layers do not run.
  BlockActivations<B, T> capture(const Ids& ids, Index layer) const {
    check_ids(ids.shape());
    return detail::capture_layer(*this, ids, checked("capture", layer));
  }

  /// X and Y of every layer, in order.
  std::vector<BlockActivations<B, T>> capture(const Ids& ids) const {
    return detail::capture_all(*this, capture(ids, 0));
  }

  /// Puts a student, which maps each token's X to its Y, in a block's place, and frees the block.
  /// Returns the student, which the model now owns. Make the model's optimizers after this.
  template <class S>
  S& splice(Index layer, S student) {
    auto& own = layers[checked("splice", layer)];
    detail::require_made_for(student, layer);
    return own.splice(std::move(student));
  }

  /// The number of parameters.
  Index footprint() const { return count_parameters(*this); }

  /// The names are transformers', but for each layer's `block`.
  void visit(auto&& member) const {
    member("model.embed_tokens", embed_tokens);
    member("model.layers", layers);
    member("model.norm", norm);
    member("lm_head", lm_head);
  }

 private:
  static constexpr const char* name = "Decoder";

  static Value scaled(Recorder<B>& tape, const Value& x, double factor) {
    return factor == 1 ? x : scale(tape, x, factor);
  }

  static void check_ids(const Shape& shape) {
    require(shape.rank() == 2, name, ": the ids have shape ", shape, ", but must be [batch, time]");
  }

  static void check_targets(const Ids& ids, const Ids& targets) {
    require(targets.shape() == ids.shape(), name, ": the ids have shape ", ids.shape(),
            ", but the targets ", targets.shape());
  }

  std::size_t checked(const char* call, Index layer) const {
    require(layer >= 0 && layer < depth(), call, ": there is no layer ", layer,
            "; the model has layers 0 to ", depth() - 1);
    return static_cast<std::size_t>(layer);
  }

  Variable<B, Wide<T>> head_cross_entropy(Recorder<B>& tape, const Value& x,
                                          const Ids& targets) const;

  Variable<B, Wide<T>> head_divergence(Recorder<B>& tape, const Value& x,
                                       const Tensor<B, T>& teacher_hidden) const;

  std::span<const Index> end_ids(const GenerateOptions& options) const {
    require(!options.stop_at_end || options_.unknown_end.empty(),
            "generate: the end tokens are unknown, so mend this or set .stop_at_end = false: ",
            options_.unknown_end);
    return options_.end_ids;
  }
};

// Defined outside the class, and so not inline, which lets the compiled target hold them.

template <class B, class T>
auto Decoder<B, T>::hidden(Recorder<B>& tape, const Ids& ids, const Positions<B>& positions) const
    -> Value {
  check_ids(ids.shape());
  require(options_.untrainable.empty() || !tape.training(), name, ": ", options_.untrainable,
          "; call tape.set_training(false) to train without it");
  const detail::LayerStack<B, T> stack{layers, positions, nullptr, recomputes_};
  return finish(tape, stack(tape, embed(tape, tape.use(ids))));
}

template <class B, class T>
auto Decoder<B, T>::hidden(const Ids& ids) const -> Tensor<B, T> {
  check_ids(ids.shape());
  return detail::infer_tiled(ids, ids.shape()[1], [&](Recorder<B>& tape, const auto& part) {
    return finish(tape, detail::LayerStack<B, T>{layers}(tape, embed(tape, part)));
  });
}

template <class B, class T>
auto Decoder<B, T>::next_logits(std::span<const std::int32_t> tokens, KvCache<B, T>& cache,
                                Index sequences) const -> const std::vector<T>& {
  return detail::next_logits(*this, tokens, decoded(cache), sequences);
}

template <class B, class T>
auto Decoder<B, T>::head_cross_entropy(Recorder<B>& tape, const Value& x, const Ids& targets) const
    -> Variable<B, Wide<T>> {
  return linear_cross_entropy(tape, x, head(), targets, {options_.logit_cap});
}

template <class B, class T>
auto Decoder<B, T>::head_divergence(Recorder<B>& tape, const Value& x,
                                    const Tensor<B, T>& teacher_hidden) const
    -> Variable<B, Wide<T>> {
  return linear_kl_divergence(tape, x, head(), teacher_hidden, {options_.logit_cap});
}

}  // namespace hyperexpert
