#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "hyperexpert/models/decoder_options.hpp"
#include "hyperexpert/models/generation.hpp"
#include "hyperexpert/models/prediction.hpp"
#include "hyperexpert/nn/embedding.hpp"
#include "hyperexpert/ops/head_loss.hpp"

namespace hyperexpert {
namespace detail {

struct ModelFolder;

template <class M>
bool has_trained_parameter(const M& module) {
  bool found = false;
  for_each_leaf(module, [&]<class Leaf>(const Path& /*path*/, const Leaf& leaf) {
    if constexpr (is_instance<Leaf, Parameter>) found = found || !leaf.frozen();
  });
  return found;
}

/// For its life, not even a parameter that `visit` leaves out can make the tape record.
template <class B>
class NoParameterGradients {
 public:
  explicit NoParameterGradients(Recorder<B>& tape)
      : tape_(tape), before_(tape.trains_parameters()) {
    tape.set_trains_parameters(false);
  }
  NoParameterGradients(const NoParameterGradients&) = delete;
  NoParameterGradients& operator=(const NoParameterGradients&) = delete;
  ~NoParameterGradients() { tape_.set_trains_parameters(before_); }

 private:
  Recorder<B>& tape_;
  bool before_;
};

}  // namespace detail

/// What decoding some sequences of one length has computed so far. It belongs to the caller, so
/// several threads can decode with one model.
template <class B, class T>
class DecoderCache : detail::MoveOnly {
 public:
  /// Starts other sequences, in the same memory.
  void clear() {
    for (auto& layer : layers_) layer.clear();
  }

 private:
  template <class, class>
  friend class Decoder;

  std::vector<RotaryCache<B, T>> layers_;
  std::vector<T> logits_;
};

/// A pre-norm decoder over ids [batch, time], in the shape of Llama, Qwen, granite or Gemma.
/// `load_decoder` builds one from a Hugging Face folder. Train it on a GrowingTape.
template <class B, class T>
class Decoder : detail::MoveOnly {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;
  using Ids = Tensor<B, std::int32_t>;
  DecoderOptions options_;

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
    out.loss = out.cross_entropy =
        linear_cross_entropy(tape, hidden(tape, ids), head(), targets, {options_.logit_cap});
    return out;
  }

  /// The mean KL from a teacher with this model's head, given that teacher's hidden(ids).
  Variable<B, Wide<T>> kl_divergence(Recorder<B>& tape, const Ids& ids,
                                     const Tensor<B, T>& teacher_hidden) const {
    return linear_kl_divergence(tape, hidden(tape, ids), head(), teacher_hidden,
                                {options_.logit_cap});
  }

  /// Inference.
  Prediction<B, T, Tensor> operator()(const Ids& ids) const {
    Prediction<B, T, Tensor> out;
    const Tensor<B, T> x = hidden(ids);
    out.logits = Tensor<B, T>::uninitialized(ids.shape().appended(options_.vocab_size));
    write_logits(x.data(), ids.size(), out.logits.mutable_data());
    return out;
  }

  Prediction<B, T, Tensor> operator()(const Ids& ids, const Ids& targets) const {
    check_targets(ids, targets);
    Prediction<B, T, Tensor> out;
    out.loss = out.cross_entropy = detail::untaped(hidden(ids), [&](auto& tape, const Value& x) {
      return linear_cross_entropy(tape, x, head(), targets, {options_.logit_cap});
    });
    return out;
  }

  Tensor<B, Wide<T>> kl_divergence(const Ids& ids, const Tensor<B, T>& teacher_hidden) const {
    return detail::untaped(hidden(ids), [&](auto& tape, const Value& x) {
      return linear_kl_divergence(tape, x, head(), teacher_hidden, {options_.logit_cap});
    });
  }

  /// What the head reads, [batch, time, n_embd].
  Value hidden(Recorder<B>& tape, const Ids& ids) const {
    check_ids(ids.shape());
    require(options_.untrainable.empty() || !tape.training(), name, ": ", options_.untrainable,
            "; call tape.set_training(false) to train without it");
    return finish(tape, run_layers(tape, embed(tape, tape.use(ids)), depth(), nullptr));
  }

  Tensor<B, T> hidden(const Ids& ids) const {
    check_ids(ids.shape());
    return detail::infer_tiled(ids, ids.shape()[1], [&](Recorder<B>& tape, const auto& part) {
      return finish(tape, run_layers(tape, embed(tape, part), depth(), nullptr));
    });
  }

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
  const std::vector<T>& next_logits(std::span<const std::int32_t> tokens, DecoderCache<B, T>& cache,
                                    Index sequences = 1) const {
    detail::check_prompt(tokens, options_.vocab_size);
    require(sequences > 0 && std::ssize(tokens) % sequences == 0, name, ": ", tokens.size(),
            " tokens do not make ", sequences, " sequences of one length");
    cache.layers_.resize(layers.size());
    require(layers.empty() || cache.layers_.front().length() == cache.layers_.back().length(), name,
            ": an error or another model has left the cache unfinished; clear it");

    Recorder<B>& tape = detail::inference_recorder<B>();
    const detail::Scope<B> scratch(tape);
    const Index time = std::ssize(tokens) / sequences;
    const auto ids = output<std::int32_t>(tape, {sequences, time});
    B::upload(ids.mutable_data(), tokens.data(), tokens.size_bytes());
    const Value h = run_layers(tape, embed(tape, ids), depth(), cache.layers_.data());

    const Index d = options_.n_embd;
    const Value last = output<T>(tape, {sequences, d});
    for_each_cell<B>(
        sequences, d,
        detail::CopySequences<T>{last.mutable_data(), d, h.data() + (time - 1) * d, time * d});
    const Index count = sequences * options_.vocab_size;
    T* logits = workspace<T>(tape, count);
    write_logits(finish(tape, last).data(), sequences, logits);
    cache.logits_.resize(static_cast<std::size_t>(count));
    B::download(cache.logits_.data(), logits, detail::bytes_of<T>(count));
    return cache.logits_;
  }

  /// The prompt, and then the new tokens, up to and with an end token.
  std::vector<std::int32_t> generate(const std::vector<std::int32_t>& prompt,
                                     const GenerateOptions& options, Rng& rng) const {
    require(!options.stop_at_end || options_.unknown_end.empty(),
            "generate: the end tokens are unknown, so mend this or set .stop_at_end = false: ",
            options_.unknown_end);
    return detail::generate<DecoderCache<B, T>>(*this, prompt, options, rng, options_.end_ids);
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
    const auto& own = layers[checked("capture", layer)];
    const auto x =
        detail::infer_tiled(ids, ids.shape()[1], [&](Recorder<B>& tape, const auto& part) {
          return own.attend(tape, run_layers(tape, embed(tape, part), layer, nullptr));
        });
    return {x, block_output(own, x)};
  }

  /// X and Y of every layer, in order.
  std::vector<BlockActivations<B, T>> capture(const Ids& ids) const {
    std::vector<BlockActivations<B, T>> all{capture(ids, 0)};
    for (std::size_t i = 1; i < layers.size(); ++i) {
      const auto x =
          detail::infer_by_sequence(all.back().y, [&](Recorder<B>& tape, const Value& y) {
            return layers[i].attend(tape, layers[i - 1].leave(tape, y));
          });
      all.push_back({x, block_output(layers[i], x)});
    }
    return all;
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

  static Tensor<B, T> block_output(const DecoderLayer<B, T>& layer, const Tensor<B, T>& x) {
    return detail::infer_by_token(
        x, [&](Recorder<B>& tape, const Value& part) { return layer.feed_forward(tape, part); });
  }

  /// The first `count` layers. Until something needs a gradient, each overwrites h, and keeps
  /// nothing.
  Value run_layers(Recorder<B>& tape, Value h, Index count, RotaryCache<B, T>* caches) const {
    for (Index i = 0; i < count; ++i) {
      const auto& layer = layers[static_cast<std::size_t>(i)];
      RotaryCache<B, T>* past = caches != nullptr ? caches + i : nullptr;
      if (h.needs_grad() || (tape.trains_parameters() && detail::has_trained_parameter(layer))) {
        h = layer.forward(tape, h, past);
      } else {
        const detail::Scope<B> scratch(tape);
        const detail::NoParameterGradients<B> unrecorded(tape);
        B::copy(h.mutable_data(), layer.forward(tape, h, past).data(),
                detail::bytes_of<T>(h.size()));
      }
    }
    return h;
  }

  void write_logits(const T* x, Index rows, T* logits) const {
    const Index classes = options_.vocab_size;
    Recorder<B>& tape = detail::inference_recorder<B>();
    const detail::Scope<B> scratch(tape);
    const detail::LinearProducts<T> products{rows, options_.n_embd, classes, x,
                                             tape.use(head()).weights()};
    multiply_matrices<B>(products.forward(logits));
    if (options_.logit_cap == 0) return;
    const auto cap = static_cast<Wide<T>>(options_.logit_cap);
    for_each_element<B>(rows * classes, detail::SoftCap<T>{logits, logits, cap});
  }
};

}  // namespace hyperexpert
