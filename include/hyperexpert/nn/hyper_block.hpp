#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/nn/block_generator.hpp"
#include "hyperexpert/nn/block_parts.hpp"
#include "hyperexpert/nn/block_router.hpp"

namespace hyperexpert {

/// A hyper-expert in its teacher's form, dense or MoE. With a teacher's tensors it is that teacher:
///
///   u = norm(x)
///   y = x + multiplier · post_norm(base_post_norm(base(u)) + routed_post_norm(routed) + generated)
///
/// The tensors' names say which parts it has. Matrices are [out, in], and each may have a bias.
///
///   norm, post_norm, base_post_norm, routed_post_norm   not trained, until train_norms()
///   base.up, base.gate, base.down     an MLP: down(act(gate u) ⊙ up u), or down(act(up u))
///   base_gate                         [1, d]: its sigmoid scales the base
///   router, experts.N.up and so on    MLPs of any widths; an absent expert's share is dropped
///   router_norm, routed_norm          norms of x, for the router and the experts in place of u
///   enc, g_u, g_v                     a Generator, which reads u / rms(u)
///   enc, gated_u, gated_v, top_k_N    or one of the gated form; the last is optional
template <class B, class T>
class HyperBlock : public Layer<HyperBlock<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;
  using Mlp = detail::BlockMlp<B, T>;

 public:
  static constexpr std::size_t tape_nodes = 40;

  /// What a forward pass computes on its way, for those who study the neurons.
  struct Pass {
    Value u{};
    Value base_neurons{};
    Value base_logits{};
    typename detail::BlockRouter<B, T>::Routes routes{};
    Value expert_neurons{};  // the experts' rows, end to end
    Value base{};            // this and the next two as their norms get them
    Value routed{};
    Value sum{};
  };

  BlockForm form;
  detail::FixedNorm<B, T> norm, router_norm, routed_norm;
  detail::FixedNorm<B, T> base_post_norm, routed_post_norm, post_norm;
  std::vector<Mlp> mlps;  // the base, and then the experts
  std::optional<Linear<B, T>> base_gate;
  std::optional<detail::BlockRouter<B, T>> router;
  std::optional<detail::BlockGenerator<B, T>> generator;

  /// It shares the tensors, so training changes them.
  HyperBlock(const BlockForm& of, NamedTensors<B, T> tensors)
      : HyperBlock(of, detail::BlockTensors<B, T>(std::move(tensors))) {}

  Value forward(Recorder<B>& tape, const Value& x) const {
    Pass pass = activate(tape, x);
    return add(tape, x, finish(tape, pass).reshape(x.shape()));
  }

  Tensor<B, T> infer(const Tensor<B, T>& x) const {
    return detail::infer_by_token(
        x, [&](Recorder<B>& tape, const Value& part) { return forward(tape, part); });
  }

  /// A pass as far as the neurons.
  Pass activate(Recorder<B>& tape, const Value& input) const {
    detail::require_width("HyperBlock", input.shape(), form.d);
    const Value x = input.reshape({input.shape().rows(), form.d});
    Pass pass{norm(tape, x)};
    const auto by_form = [&](const Value& gate, const Value& up) {
      return detail::neurons(tape, form.activation, gate, up);
    };
    if (mlps.front().width() > 0) {
      pass.base_neurons =
          detail::mlp_neurons(tape, base_mlp(), pass.u, mlps.front().is_gated(), by_form);
      if (base_gate) pass.base_logits = (*base_gate)(tape, pass.u);
    }
    if (!has_experts_) return pass;
    Value seen = router_norm ? router_norm(tape, x) : pass.u;
    if (form.router_norm_scale != 1) seen = scale(tape, seen, form.router_norm_scale);
    pass.routes = (*router)(tape, seen);
    const Value rows =
        detail::dispatch(tape, routed_norm ? routed_norm(tape, x) : pass.u, pass.routes.rows);
    pass.expert_neurons =
        detail::mlp_neurons(tape, expert_mlps(pass), rows, gated_experts_, by_form);
    return pass;
  }

  /// The rest of it. Returns y − x, as [tokens, d].
  Value finish(Recorder<B>& tape, Pass& pass) const {
    if (pass.base_neurons.has_value()) {
      pass.base = detail::mlp_output(tape, base_mlp(), pass.base_neurons);
      if (base_gate) pass.base = detail::gate_rows(tape, pass.base, pass.base_logits);
      pass.sum = base_post_norm(tape, pass.base);
    }
    if (has_experts_) {
      const Value rows = detail::mlp_output(tape, expert_mlps(pass), pass.expert_neurons);
      pass.routed = detail::combine(tape, rows.reshape({pass.routes.weights.size(), form.d}),
                                    pass.routes.weights, pass.routes.rows);
      const Value routed = routed_post_norm(tape, pass.routed);
      pass.sum = pass.sum.has_value() ? add(tape, pass.sum, routed) : routed;
    }
    if (!pass.sum.has_value()) pass.sum = scale(tape, pass.u, 0);
    if (generator) pass.sum = generator->added_to(tape, pass.sum, pass.u);
    const Value change = post_norm(tape, pass.sum);
    return form.multiplier == 1 ? change : scale(tape, change, form.multiplier);
  }

  void visit(auto&& member) const {
    member("norm", norm);
    member("router_norm", router_norm);
    member("routed_norm", routed_norm);
    for (const Mlp& mlp : mlps) member(mlp.name, mlp);
    member("base_gate", base_gate);
    member("router", router);
    member("", generator);
    member("base_post_norm", base_post_norm);
    member("routed_post_norm", routed_post_norm);
    member("post_norm", post_norm);
  }

  /// Makes parameters of its norms and its experts' scales. Make optimizers after this.
  void train_norms() {
    for (auto* part :
         {&norm, &router_norm, &routed_norm, &base_post_norm, &routed_post_norm, &post_norm})
      part->make_parameters();
    if (router) router->make_parameters();
  }

  /// A file keeps the form, so `load_block` needs nothing else.
  Metadata metadata() const { return {{"form", detail::form_text(form)}}; }

  /// Handles to all its tensors, as the constructor takes them.
  NamedTensors<B, T> tensors() const { return named_tensors<B, T>(*this); }

 private:
  HyperBlock(const BlockForm& of, detail::BlockTensors<B, T>&& tensors)
      : form(checked(of)),
        norm(tensors, "norm", form, form.norm),
        router_norm(tensors, "router_norm", form),
        routed_norm(tensors, "routed_norm", form),
        base_post_norm(tensors, "base_post_norm", form),
        routed_post_norm(tensors, "routed_post_norm", form),
        post_norm(tensors, "post_norm", form) {
    mlps.emplace_back(tensors, "base", form);
    if (tensors.has("base_gate")) base_gate = tensors.linear("base_gate", 1, form.d);
    if (tensors.has("enc")) generator.emplace(tensors, form.d);
    if (tensors.has("router")) router.emplace(tensors, form);
    for (Index e = 0; router && e < router->experts(); ++e) {
      const Mlp& expert = mlps.emplace_back(tensors, detail::concat("experts.", e), form);
      if (expert.width() == 0) continue;
      require(!has_experts_ || expert.is_gated() == gated_experts_, "HyperBlock: ", expert.name,
              " differs from the experts before it: all have a gate, or none");
      has_experts_ = true;
      gated_experts_ = expert.is_gated();
    }
    tensors.require_all_taken();
  }

  static BlockForm checked(const BlockForm& form) {
    detail::require_positive("HyperBlock", "d", form.d);
    detail::require_rate("HyperBlock", "eps", form.eps);
    return form;
  }

  detail::WholeMlp<B, T> base_mlp() const { return {mlps.front().matrices()}; }
  detail::RoutedMlps<B, T, Mlp> expert_mlps(const Pass& pass) const {
    return {std::span<const Mlp>(mlps).subspan(1), pass.routes.rows.starts};
  }

  bool has_experts_ = false;
  bool gated_experts_ = false;
};

}  // namespace hyperexpert
