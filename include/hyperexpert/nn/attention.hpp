#pragma once

#include <tuple>

#include "hyperexpert/nn/attention_cache.hpp"
#include "hyperexpert/nn/dropout.hpp"
#include "hyperexpert/nn/linear.hpp"
#include "hyperexpert/ops/attention.hpp"

namespace hyperexpert {

struct CausalSelfAttentionOptions {
  Index n_embd = 0;
  Index n_head = 0;
  Index block_size = 0;
  double dropout = 0;
};

namespace detail {

inline void require_window(const char* layer, Index length, Index block_size) {
  require(length <= block_size, layer, ": the sequence has ", length, " tokens, but block_size is ",
          block_size);
}

}  // namespace detail

/// y = proj(softmax(q kᵀ / √head_dim) v) over x[..., time, n_embd], where a token sees itself and
/// those before it. Dropout applies to the softmax and to y.
template <class B, class T>
class CausalSelfAttention : public Layer<CausalSelfAttention<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;
  CausalSelfAttentionOptions options_;

 public:
  static constexpr std::size_t tape_nodes = 6;

  Linear<B, T> q;
  Linear<B, T> k;
  Linear<B, T> v;
  Linear<B, T> proj;
  Dropout<B, T> attn_drop;
  Dropout<B, T> resid_drop;

  CausalSelfAttention(const CausalSelfAttentionOptions& options, Rng& rng)
      : options_(checked(options)),
        q(square(), rng),
        k(square(), rng),
        v(square(), rng),
        proj(square(), rng),
        attn_drop({options.dropout}, rng),
        resid_drop({options.dropout}, rng) {}

  /// With `past`, x is the next tokens of that one sequence, and is added to it.
  Value forward(Recorder<B>& tape, const Value& x, AttentionCache<B, T>* past = nullptr) const {
    check_input(x.shape());
    const Value queries = q(tape, x);
    Value keys = k(tape, x);
    Value values = v(tape, x);
    if (past) std::tie(keys, values) = past->append(tape, keys, values, options_.block_size);
    const Value mixed =
        attention(tape, queries, keys, values, options_.n_head, attn_drop.next_mask(tape));
    return resid_drop(tape, proj(tape, mixed));
  }

  /// Inference on the next tokens x[time, n_embd] of the cache's sequence.
  Tensor<B, T> decode(const Tensor<B, T>& x, AttentionCache<B, T>& cache) const {
    return detail::untaped(x,
                           [&](auto& tape, const Value& in) { return forward(tape, in, &cache); });
  }

  Tensor<B, T> infer(const Tensor<B, T>& x) const {
    check_input(x.shape());
    return detail::infer_by_sequence(
        x, [&](auto& tape, const Value& part) { return forward(tape, part); });
  }

  void visit(auto&& member) const {
    member("mask", detail::CausalMask{options_.block_size, dtype_of<T>});
    member("q", q);
    member("k", k);
    member("v", v);
    member("proj", proj);
    member("attn_drop", attn_drop);
    member("resid_drop", resid_drop);
  }

 private:
  static constexpr const char* name = "CausalSelfAttention";

  static CausalSelfAttentionOptions checked(const CausalSelfAttentionOptions& options) {
    detail::require_positive(name, "n_embd", options.n_embd);
    detail::require_positive(name, "n_head", options.n_head);
    detail::require_positive(name, "block_size", options.block_size);
    require(options.n_embd % options.n_head == 0, name, ": n_embd is ", options.n_embd,
            ", which n_head, ", options.n_head, ", does not divide");
    return options;
  }

  LinearOptions square() const { return {options_.n_embd, options_.n_embd, false}; }

  void check_input(const Shape& shape) const {
    require(shape.rank() >= 2 && shape.width() == options_.n_embd, name, ": the input has shape ",
            shape, ", but must be [..., time, ", options_.n_embd, "]");
    detail::require_window(name, shape[-2], options_.block_size);
  }
};

}  // namespace hyperexpert
