#pragma once

#include "hyperexpert/nn/attention_cache.hpp"
#include "hyperexpert/nn/dropout.hpp"
#include "hyperexpert/nn/linear.hpp"

namespace hyperexpert::detail {

inline void require_window(const char* layer, Index length, Index block_size) {
  require(length <= block_size, layer, ": the sequence has ", length, " tokens, but block_size is ",
          block_size);
}

template <class B, class T>
struct QueriesKeysValues {
  Variable<B, T> q;
  Variable<B, T> k;
  Variable<B, T> v;
};

struct SelfAttentionForm {
  const char* name;
  Index n_embd;
  AttentionOptions heads;
  Index block_size;      // the longest sequence; 0 is no limit
  const void* identity;  // tells its cache from another layer's
};

/// The attention layer, over x[..., time, n_embd]. Derived holds the weights, under its family's
/// names, and has `form()`, `attn_drop`, and the steps before and after the attention itself:
/// `project(tape, x, positions, skipped)` and `leave(tape, mixed, residual)`.
template <class Derived, class B, class T>
class SelfAttention : public Layer<Derived, B, T> {
  static_assert(check_layer_types<B, T>());

  using Value = Variable<B, T>;

 public:
  /// With `past`, x is the next tokens of its sequences, and is added to it. A residual, if given,
  /// is added to the result. With positions[..., time], a token sees only its own example.
  Value forward(Recorder<B>& tape, const Value& x, AttentionCache<B, T>* past = nullptr,
                const Value& residual = {}, const Positions<B>& positions = {}) const {
    const auto& layer = static_cast<const Derived&>(*this);
    const SelfAttentionForm form = checked_form(x.shape());
    if (past) past->claim(form.identity);
    if (past && form.block_size > 0) past->reserve(x.shape()[-2], form.block_size);
    const auto [q, k, v] = layer.project(tape, x, positions, past ? past->length() : 0);
    const DropoutMask mask = layer.attn_drop.next_mask(tape);
    return layer.leave(tape,
                       past ? past->attend(tape, q, k, v, form.heads, mask, positions)
                            : attention(tape, q, k, v, form.heads, mask, positions),
                       residual);
  }

  /// Inference on the next tokens x[..., time, n_embd] of the cache's sequences.
  Tensor<B, T> decode(const Tensor<B, T>& x, AttentionCache<B, T>& cache) const {
    return untaped(x, [&](auto& tape, const Value& in) { return this->forward(tape, in, &cache); });
  }

  Tensor<B, T> infer(const Tensor<B, T>& x) const {
    checked_form(x.shape());
    return infer_by_sequence(
        x, [&](auto& tape, const Value& part) { return this->forward(tape, part); });
  }

 private:
  SelfAttentionForm checked_form(const Shape& x) const {
    const SelfAttentionForm form = static_cast<const Derived&>(*this).form();
    require(x.rank() >= 2 && x.width() == form.n_embd, form.name, ": the input has shape ", x,
            ", but must be [..., time, ", form.n_embd, "]");
    if (form.block_size > 0) require_window(form.name, x[-2], form.block_size);
    return form;
  }
};

}  // namespace hyperexpert::detail
