#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "hyperexpert/models/any_student.hpp"
#include "hyperexpert/nn/hyper_block.hpp"
#include "hyperexpert/nn/rotary_attention.hpp"

namespace hyperexpert {

struct DecoderLayerOptions {
  RotaryAttentionOptions attention{};  // its eps and norm_offset serve the layer's norms too
  bool norm_attention_output = false;
  double attention_multiplier = 1;
  bool scaled_output = false;  // by a stored layer_scalar
};

/// One layer of a Decoder, over h[..., time, d]:
///
///   X = h + multiplier · post_attention_layernorm(self_attn(input_layernorm(h)))
///   Y = block(X), and the output is layer_scalar · Y
template <class B, class T>
class DecoderLayer : detail::MoveOnly {
  using Value = Variable<B, T>;

 public:
  RMSNorm<B, T> input_layernorm;
  RotaryAttention<B, T> self_attn;
  std::optional<RMSNorm<B, T>> post_attention_layernorm;
  std::optional<Tensor<B, T>> layer_scalar;  // [1], not trained

  /// It has no block until one is spliced in, and Y is X.
  DecoderLayer(const DecoderLayerOptions& options, Rng& rng)
      : input_layernorm(norm_of(options.attention)),
        self_attn(options.attention, rng),
        multiplier_(options.attention_multiplier) {
    if (options.norm_attention_output) post_attention_layernorm.emplace(norm_of(options.attention));
    if (options.scaled_output) layer_scalar = full<B, T>({1}, 1);
  }

  /// From h to X.
  Value attend(Recorder<B>& tape, const Value& h, AttentionCache<B, T>* past = nullptr,
               const Positions<B>& positions = {}) const;

  /// From X to Y.
  Value feed_forward(Recorder<B>& tape, const Value& x) const;

  /// From Y to the next layer's h.
  Value leave(Recorder<B>& tape, const Value& y) const {
    return layer_scalar ? multiply(tape, y, layer_scalar->reshape({})) : y;
  }

  Value forward(Recorder<B>& tape, const Value& h, AttentionCache<B, T>* past = nullptr,
                const Positions<B>& positions = {}) const {
    return leave(tape, feed_forward(tape, attend(tape, h, past, positions)));
  }

  /// Puts a student in the block's place, and frees what was there.
  template <class S>
  S& splice(S student) {
    if constexpr (requires { student.options().chunk; }) {
      require(student.options().chunk <= 1,
              "splice: the expert has chunk = ", student.options().chunk,
              ", but a Decoder's blocks read one token at a time");
    }
    const Tensor<B, T> probe({1, 1, input_layernorm.weight.shape()[0]});
    const auto y = detail::untaped(
        probe, [&](auto& tape, const Value& x) { return student.forward(tape, x); });
    require(y.shape() == probe.shape(), "splice: the student maps x of shape ", probe.shape(),
            " to ", y.shape(), ", but y has the shape of x");
    auto owned = std::make_shared<S>(std::move(student));
    block_.reset();
    student_.reset();
    if constexpr (std::same_as<S, HyperBlock<B, T>>) {
      block_ = owned;
    } else {
      student_.emplace(owned);
    }
    return *owned;
  }

  /// What is in the block's place, or null if that is of another type.
  template <class S = HyperBlock<B, T>>
  const S* block() const {
    if constexpr (std::same_as<S, HyperBlock<B, T>>) {
      return block_.get();
    } else {
      return student_ ? student_->template as<S>() : nullptr;
    }
  }

  void visit(auto&& member) const {
    member("input_layernorm", input_layernorm);
    member("self_attn", self_attn);
    member("post_attention_layernorm", post_attention_layernorm);
    if (block_) member("block", std::as_const(*block_));
    member("block", student_);
    member("layer_scalar", layer_scalar);
  }

 private:
  static RMSNormOptions norm_of(const RotaryAttentionOptions& attention) {
    return {attention.n_embd, attention.eps, attention.norm_offset};
  }

  double multiplier_;
  std::shared_ptr<HyperBlock<B, T>> block_;  // or
  std::optional<detail::AnyStudent<B, T>> student_;
};

// Defined outside the class, and so not inline, which lets the compiled target hold them.

template <class B, class T>
auto DecoderLayer<B, T>::attend(Recorder<B>& tape, const Value& h, AttentionCache<B, T>* past,
                                const Positions<B>& positions) const -> Value {
  const Value u = input_layernorm(tape, h);
  if (!post_attention_layernorm && multiplier_ == 1)
    return self_attn.forward(tape, u, past, h, positions);
  Value change = self_attn.forward(tape, u, past, {}, positions);
  if (post_attention_layernorm) change = (*post_attention_layernorm)(tape, change);
  return add(tape, h, multiplier_ == 1 ? change : scale(tape, change, multiplier_));
}

template <class B, class T>
auto DecoderLayer<B, T>::feed_forward(Recorder<B>& tape, const Value& x) const -> Value {
  if (block_) return block_->forward(tape, x);
  return student_ ? (*student_)(tape, x) : x;
}

}  // namespace hyperexpert
