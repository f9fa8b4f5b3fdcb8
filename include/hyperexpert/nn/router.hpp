#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "hyperexpert/nn/linear.hpp"
#include "hyperexpert/ops/dispatch.hpp"
#include "hyperexpert/ops/router_loss.hpp"
#include "hyperexpert/ops/top_k.hpp"

namespace hyperexpert {

/// How a router scores and balances. T is the number of tokens, E of experts, nₑ is an expert's
/// load and Pₑ its mean probability. The balance loss is from "Switch Transformers" (Fedus and
/// others, 2021), the z-loss from "ST-MoE" (Zoph and others, 2022), and the bias from
/// "Auxiliary-Loss-Free Load Balancing" (Wang and others, 2024).
struct RoutingOptions {
  double logit_loss = 0.01;     // × mean(logits²), which does not measure load
  double balance_loss = 0;      // × E · Σ nₑ / (T k) · Pₑ
  double z_loss = 0;            // × mean(logsumexp(logits)²)
  bool renormalize = true;      // divide the chosen scores by their sum + 1e-6
  bool sigmoid_scores = false;  // DeepSeek-V3: choose by σ(logit) + bias, and weigh by σ(logit)
  double bias_rate = 1e-3;      // with those, training adds this · sign(mean n − nₑ) to the bias
};

struct TopKRouterOptions {
  Index n_embd = 0;
  Index num_experts = 0;
  Index top_k = 2;
  bool detach_routing_weights = false;  // the gate then learns from the router loss alone
  RoutingOptions routing{};
};

/// A router's result: variables from a taped call, and tensors from an untaped one.
template <class B, class T, template <class, class> class Value = Variable>
struct Routing {
  Value<B, Wide<T>> weights;       // [..., top_k]
  Value<B, std::int32_t> indices;  // [..., top_k], best first; the lowest index wins a tie
  Value<B, Wide<T>> router_loss;   // rank 0
  std::vector<Index> loads;        // how many tokens each expert got

  friend Routing<B, T, Tensor> owned(const Routing& routing) {
    return {routing.weights.to_tensor(), routing.indices.to_tensor(),
            routing.router_loss.to_tensor(), routing.loads};
  }
};

/// Chooses top_k experts for each token of x[..., n_embd], from logits = gate(x).
template <class B, class T>
class TopKRouter : public Layer<TopKRouter<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

  using A = Wide<T>;
  TopKRouterOptions options_;

 public:
  static constexpr std::size_t tape_nodes = 3;

  Linear<B, T> gate;
  std::optional<Tensor<B, A>> bias;  // [num_experts], not trained; only with sigmoid scores

  TopKRouter(const TopKRouterOptions& options, Rng& rng)
      : options_(checked(options)), gate({options.n_embd, options.num_experts, false}, rng) {
    if (options.routing.sigmoid_scores) bias = zeros<B, A>({options.num_experts});
  }

  /// `assignments`, if given, gets the tokens sorted by expert.
  Routing<B, T> forward(Recorder<B>& tape, const Variable<B, T>& x,
                        detail::Assignments* assignments = nullptr) const {
    detail::require_width(name, x.shape(), options_.n_embd);
    const RoutingOptions& routing = options_.routing;
    const auto logits = detail::affine<A>(tape, x, tape.use(gate.weight));
    const auto choice = detail::top_k(
        tape, options_.detach_routing_weights ? logits.detach() : logits, options_.top_k,
        routing.sigmoid_scores, routing.renormalize, selection_bias(tape));
    const detail::SortByKey sorted = detail::sort_ids(tape, choice.indices, options_.num_experts);
    const auto loss = detail::router_loss(tape, logits, choice.scores, sorted, routing);
    if (bias && tape.training() && !tape.replaying()) {
      Tensor<B, A> handle = *bias;
      for_each_element<B>(handle.size(), detail::BalanceBias<A>{handle.mutable_data(), sorted,
                                                                static_cast<A>(routing.bias_rate)});
    }

    const detail::Assignments sorted_rows = detail::assign(tape, sorted, options_.top_k);
    if (assignments != nullptr) *assignments = sorted_rows;
    return {choice.weights, choice.indices, loss, sorted_rows.loads()};
  }

  void visit(auto&& member) const {
    member("gate", gate);
    member("bias", bias);
  }

 private:
  static constexpr const char* name = "TopKRouter";

  /// A second run must choose by the bias as it was before the first run moved it.
  const A* selection_bias(Recorder<B>& tape) const {
    if (!bias || !tape.recomputing()) return bias ? bias->data() : nullptr;
    const auto values = host_workspace<A>(tape, bias->size());
    B::download(values.data(), bias->data(), bias->bytes());
    tape.same_on_replay(values);
    A* own = workspace<A>(tape, bias->size());
    B::upload(own, values.data(), bias->bytes());
    return own;
  }

  static TopKRouterOptions checked(const TopKRouterOptions& options) {
    detail::require_positive(name, "n_embd", options.n_embd);
    detail::require_positive(name, "num_experts", options.num_experts);
    require(options.top_k >= 1 && options.top_k <= options.num_experts, name, ": top_k is ",
            options.top_k, ", but must be from 1 to num_experts, which is ", options.num_experts);
    detail::require_rate(name, "logit_loss", options.routing.logit_loss);
    detail::require_rate(name, "balance_loss", options.routing.balance_loss);
    detail::require_rate(name, "z_loss", options.routing.z_loss);
    detail::require_rate(name, "bias_rate", options.routing.bias_rate);
    return options;
  }
};

}  // namespace hyperexpert
