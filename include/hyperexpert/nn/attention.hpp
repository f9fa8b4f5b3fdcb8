#pragma once

#include "hyperexpert/nn/self_attention.hpp"
#include "hyperexpert/ops/arithmetic.hpp"

namespace hyperexpert {

struct CausalSelfAttentionOptions {
  Index n_embd = 0;
  Index n_head = 0;
  Index block_size = 0;
  double dropout = 0;
};

/// y = proj(softmax(q kᵀ / √head_dim) v) over x[..., time, n_embd], where a token sees itself and
/// those before it. Dropout applies to the softmax and to y.
template <class B, class T>
class CausalSelfAttention : public detail::SelfAttention<CausalSelfAttention<B, T>, B, T> {
  friend class detail::SelfAttention<CausalSelfAttention, B, T>;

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

  detail::SelfAttentionForm form() const {
    return {name, options_.n_embd, {options_.n_head}, options_.block_size, k.weight.identity()};
  }

  detail::QueriesKeysValues<B, T> project(Recorder<B>& tape, const Value& x,
                                          const Positions<B>& /*positions*/,
                                          Index /*skipped*/) const {
    return {q(tape, x), k(tape, x), v(tape, x)};
  }

  Value leave(Recorder<B>& tape, const Value& mixed, const Value& residual) const {
    const Value y = resid_drop(tape, proj(tape, mixed));
    return residual.has_value() ? add(tape, residual, y) : y;
  }
};

}  // namespace hyperexpert
