#pragma once

#include <optional>
#include <vector>

#include "hyperexpert/nn/rms_norm.hpp"
#include "hyperexpert/nn/self_attention.hpp"
#include "hyperexpert/ops/rope.hpp"

namespace hyperexpert {

struct RotaryAttentionOptions {
  Index n_embd = 0;
  Index n_head = 0;
  Index n_key_head = 0;  // of the keys and values; 0 is n_head
  RopeOptions rope{};    // a head_dim of 0 is n_embd / n_head
  double scale = 0;      // of the scores; 0 is 1 / √head_dim
  Index window = 0;      // the most tokens that one sees, itself included; 0 is no limit
  bool input_bias = false;
  bool output_bias = false;
  bool norm_queries_and_keys = false;  // by an RMS norm in each head
  bool norm_values = false;            // the same, with no weight
  bool keys_as_values = false;         // no v_proj: the values are k_proj's too
  double eps = 1e-6;                   // of those norms
  double norm_offset = 0;
  double deviation = detail::initial_deviation;  // of the first weights
  double dropout = 0;                            // of the softmax
};

/// The attention of Llama and its heirs, over x[..., time, n_embd]:
/// y = o_proj(attention(rope(q_proj x), rope(k_proj x), v_proj x)).
template <class B, class T>
class RotaryAttention : public detail::SelfAttention<RotaryAttention<B, T>, B, T> {
  friend class detail::SelfAttention<RotaryAttention, B, T>;

  using Value = Variable<B, T>;
  RotaryAttentionOptions options_;

 public:
  static constexpr std::size_t tape_nodes = 10;

  Linear<B, T> q_proj;
  Linear<B, T> k_proj;
  std::optional<Linear<B, T>> v_proj;
  Linear<B, T> o_proj;
  std::optional<RMSNorm<B, T>> q_norm;
  std::optional<RMSNorm<B, T>> k_norm;
  Dropout<B, T> attn_drop;

  RotaryAttention(const RotaryAttentionOptions& options, Rng& rng)
      : options_(completed(options)),
        q_proj(input(options_.n_head), rng),
        k_proj(input(options_.n_key_head), rng),
        o_proj(
            {options_.n_head * head_dim(), options.n_embd, options.output_bias, options.deviation},
            rng),
        attn_drop({options.dropout}, rng) {
    if (!options.keys_as_values) v_proj.emplace(input(options_.n_key_head), rng);
    if (options.norm_values) ones_ = full<B, T>({head_dim()}, 1);
    if (!options.norm_queries_and_keys) return;
    q_norm.emplace(RMSNormOptions{head_dim(), options.eps, options.norm_offset});
    k_norm.emplace(RMSNormOptions{head_dim(), options.eps, options.norm_offset});
  }

  const RotaryAttentionOptions& options() const { return options_; }

  void visit(auto&& member) const {
    member("q_proj", q_proj);
    member("k_proj", k_proj);
    member("v_proj", v_proj);
    member("o_proj", o_proj);
    member("q_norm", q_norm);
    member("k_norm", k_norm);
    member("attn_drop", attn_drop);
  }

 private:
  static constexpr const char* name = "RotaryAttention";

  static RotaryAttentionOptions completed(RotaryAttentionOptions options) {
    detail::require_positive(name, "n_embd", options.n_embd);
    detail::require_positive(name, "n_head", options.n_head);
    if (options.n_key_head == 0) options.n_key_head = options.n_head;
    require(options.n_key_head > 0 && options.n_head % options.n_key_head == 0, name,
            ": n_head is ", options.n_head, ", which n_key_head, ", options.n_key_head,
            ", does not divide");
    if (options.rope.head_dim == 0) {
      require(options.n_embd % options.n_head == 0, name, ": n_embd is ", options.n_embd,
              ", which n_head, ", options.n_head, ", does not divide; give rope.head_dim");
      options.rope.head_dim = options.n_embd / options.n_head;
    }
    return options;
  }

  detail::SelfAttentionForm form() const {
    const AttentionOptions heads{options_.n_head, options_.scale, options_.window};
    return {name, options_.n_embd, heads, 0, k_proj.weight.identity()};
  }

  detail::QueriesKeysValues<B, T> project(Recorder<B>& tape, const Value& x,
                                          const Positions<B>& positions, Index skipped) const {
    Value q = q_proj(tape, x);
    Value k = k_proj(tape, x);
    Value v = v_proj ? (*v_proj)(tape, x) : k;
    if (q_norm) q = (*q_norm)(tape, by_head(q)).reshape(q.shape());
    if (k_norm) k = (*k_norm)(tape, by_head(k)).reshape(k.shape());
    if (options_.norm_values)
      v = rms_norm(tape, by_head(v), ones_, options_.eps).reshape(v.shape());
    const auto turns =
        detail::rope_turns<Wide<T>>(tape, options_.rope, x.shape(), positions, skipped);
    return {detail::rotate(tape, q, turns), detail::rotate(tape, k, turns), v};
  }

  Value leave(Recorder<B>& tape, const Value& mixed, const Value& residual) const {
    return o_proj.forward(tape, mixed, residual);
  }

  Index head_dim() const { return options_.rope.head_dim; }

  LinearOptions input(Index heads) const {
    return {options_.n_embd, heads * head_dim(), options_.input_bias, options_.deviation};
  }

  Value by_head(const Value& x) const { return x.reshape({x.size() / head_dim(), head_dim()}); }

  Tensor<B, T> ones_;
};

}  // namespace hyperexpert
