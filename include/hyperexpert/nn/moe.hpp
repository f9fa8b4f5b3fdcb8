#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "hyperexpert/nn/dropout.hpp"
#include "hyperexpert/nn/moe_expert.hpp"
#include "hyperexpert/nn/router.hpp"

namespace hyperexpert {

/// What an MoE layer's experts are like.
struct ExpertsOptions {
  Index hidden_mult = 4;
  bool gated = false;  // SwiGLU
  Index shared = 0;    // experts that every token uses, with weight 1, beside the routed ones
  Index hidden = 0;    // an expert's hidden width; 0 for hidden_mult · n_embd
};

struct MoEFeedForwardOptions {
  Index n_embd = 0;
  Index num_experts = 4;
  Index top_k = 2;
  double dropout = 0.1;
  bool detach_routing_weights = false;
  RoutingOptions routing{};
  ExpertsOptions experts{};
};

/// An MoE layer's result: variables from a taped call, and tensors from an untaped one.
template <class B, class T, template <class, class> class Value = Variable>
struct Routed {
  Value<B, T> output;
  Value<B, Wide<T>> router_loss;  // rank 0; add it to the task's loss
  std::vector<Index> loads;       // how many tokens each expert got

  friend Routed<B, T, Tensor> owned(const Routed& routed) {
    return {routed.output.to_tensor(), routed.router_loss.to_tensor(), routed.loads};
  }
};

/// y = dropout(Σ weight · expert(x)) over each token's top_k experts, for x[..., n_embd]
/// (Shazeer and others, "Outrageously Large Neural Networks", 2017).
template <class B, class T>
class MoEFeedForward : public Layer<MoEFeedForward<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;
  using Expert = MoEExpert<B, T>;

 public:
  /// The router, routed and shared experts, and then dispatch, combine, add and dropout.
  static constexpr std::size_t tape_nodes =
      TopKRouter<B, T>::tape_nodes + 2 * Expert::tape_nodes + 4;

  TopKRouter<B, T> router;
  std::vector<Expert> experts;
  std::optional<Expert> shared_experts;  // a sum of experts is one expert that is wider
  Dropout<B, T> drop;

  MoEFeedForward(const MoEFeedForwardOptions& options, Rng& rng)
      : router({options.n_embd, options.num_experts, options.top_k, options.detach_routing_weights,
                options.routing},
               rng),
        drop({options.dropout}, rng),
        top_k_(options.top_k) {
    const auto [hidden_mult, gated, shared, hidden] = options.experts;
    require(shared >= 0, "MoEFeedForward: experts.shared must not be negative, but is ", shared);
    const auto real = [](Index size) { return static_cast<double>(size); };
    const double width = hidden != 0 ? real(hidden) : real(options.n_embd) * real(hidden_mult);
    detail::require_memory<B>("MoEFeedForward", (gated ? 3 : 2) * real(options.n_embd) * width *
                                                    (real(options.num_experts) + real(shared)) *
                                                    sizeof(T));
    for (Index e = 0; e < options.num_experts; ++e)
      experts.emplace_back(MoEExpertOptions{options.n_embd, hidden_mult, gated, hidden}, rng);
    if (shared == 0) return;
    const Index together = shared * experts.front().fc1.weight.shape()[0];
    shared_experts.emplace(
        MoEExpertOptions{.n_embd = options.n_embd, .gated = gated, .hidden = together}, rng);
  }

  Routed<B, T> forward(Recorder<B>& tape, const Value& x) const {
    detail::Assignments assignments;
    Routing<B, T> routing = router.forward(tape, x, &assignments);
    const Value rows = detail::dispatch(tape, x, assignments);
    const detail::RoutedMlps<B, T, Expert> all{experts, assignments.starts};
    const Value results = detail::expert_mlp(tape, all, rows, experts.front().fc3.has_value());
    Value y = detail::combine(tape, results.reshape(rows.shape()), routing.weights, assignments);
    if (shared_experts) y = add(tape, y, (*shared_experts)(tape, x));
    return {drop(tape, y), routing.router_loss, std::move(routing.loads)};
  }

  /// The balance loss is not a sum over tiles, so the router also sees the batch whole. A GPU takes
  /// no tiles: each would wait for the host.
  Routed<B, T, Tensor> infer(const Tensor<B, T>& x) const {
    if (!B::is_host) return Layer<MoEFeedForward, B, T>::infer(x);
    auto routing = router(x);
    const auto run = [&](Recorder<B>& tape, const Value& part) {
      return forward(tape, part).output;
    };
    return {detail::infer_by_token(x, run), routing.router_loss, std::move(routing.loads)};
  }

  /// The parameters that one token reads.
  Index footprint_per_token() const {
    return this->footprint() - (std::ssize(experts) - top_k_) * experts.front().footprint();
  }

  void visit(auto&& member) const {
    member("router", router);
    member("experts", experts);
    member("shared_experts", shared_experts);
    member("drop", drop);
  }

 private:
  Index top_k_;
};

}  // namespace hyperexpert
