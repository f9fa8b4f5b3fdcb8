#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "hyperexpert/nn/attention.hpp"
#include "hyperexpert/nn/block_cache.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"
#include "hyperexpert/nn/moe.hpp"
#include "hyperexpert/nn/rms_norm.hpp"

namespace hyperexpert {

struct MoEBlockOptions {
  Index n_embd = 0;
  Index n_head = 0;
  Index block_size = 0;
  double dropout = 0;
  Index num_experts = 4;
  Index top_k = 2;
  bool detach_routing_weights = false;
  RoutingOptions routing{};
  ExpertsOptions experts{};
};

/// A transformer layer over [..., time, n_embd]: X = x + attn(ln1(x)), then Y = X + moe(ln2(X)).
/// The step from X to Y is what a hyper-expert learns, and can replace.
template <class B, class T>
class MoEBlock : public Layer<MoEBlock<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;
  using Ids = std::span<const std::int32_t>;

 public:
  /// Each half has a norm and an add. A hyper-expert needs less than the half that it replaces.
  static constexpr std::size_t tape_nodes =
      CausalSelfAttention<B, T>::tape_nodes + MoEFeedForward<B, T>::tape_nodes + 4;
  static_assert(GemmaHyperExpert<B, T>::tape_nodes <= MoEFeedForward<B, T>::tape_nodes + 3);

  RMSNorm<B, T> ln1;
  CausalSelfAttention<B, T> attn;
  std::optional<RMSNorm<B, T>> ln2;  // this and `moe` go in a splice
  std::optional<MoEFeedForward<B, T>> moe;
  std::optional<GemmaHyperExpert<B, T>> expert;

  MoEBlock(const MoEBlockOptions& options, Rng& rng)
      : ln1({.dim = options.n_embd}),
        attn({options.n_embd, options.n_head, options.block_size, options.dropout}, rng),
        ln2(RMSNormOptions{.dim = options.n_embd}),
        moe(std::in_place,
            MoEFeedForwardOptions{options.n_embd, options.num_experts, options.top_k,
                                  options.dropout, options.detach_routing_weights, options.routing,
                                  options.experts},
            rng) {}

  /// Only an expert with boundaries needs `ids`, one for each token, on the host.
  Routed<B, T> forward(Recorder<B>& tape, const Value& x, Ids ids = {},
                       BlockCache<B, T>* past = nullptr) const {
    return feed_forward(tape, attend(tape, x, past ? &past->attention : nullptr), ids,
                        past ? &past->expert : nullptr);
  }

  /// From x to X.
  Value attend(Recorder<B>& tape, const Value& x, AttentionCache<B, T>* past = nullptr) const {
    return add(tape, x, attn.forward(tape, ln1(tape, x), past));
  }

  /// From X to Y. Without `moe` the router loss is zero, and there are no loads.
  Routed<B, T> feed_forward(Recorder<B>& tape, const Value& x, Ids ids = {},
                            ExpertCache<B, T>* past = nullptr) const {
    if (moe) {
      Routed<B, T> routed = (*moe)(tape, (*ln2)(tape, x));
      routed.output = add(tape, x, routed.output);
      return routed;
    }
    const auto zero = output<Wide<T>>(tape, {});
    B::zero(zero.mutable_data(), sizeof(Wide<T>));
    return {expert ? expert->forward(tape, x, ids, past) : x, zero, {}};
  }

  /// Puts the expert in place of ln2, moe and their residual add, and frees them.
  void splice(GemmaHyperExpert<B, T> replacement) {
    require(replacement.options().d == ln1.weight.size(),
            "splice: the expert has d = ", replacement.options().d, ", but the model's n_embd is ",
            ln1.weight.size());
    remove_feed_forward();
    expert = std::move(replacement);
  }

  /// Leaves Y = X: the baseline that shows what the block was worth.
  void remove_feed_forward() {
    ln2.reset();
    moe.reset();
    expert.reset();
  }

  /// The parameters that one token reads.
  Index footprint_per_token() const {
    return this->footprint() - (moe ? moe->footprint() - moe->footprint_per_token() : 0);
  }

  void visit(auto&& member) const {
    member("ln1", ln1);
    member("attn", attn);
    member("ln2", ln2);
    member("moe", moe);
    member("expert", expert);
  }
};

}  // namespace hyperexpert
