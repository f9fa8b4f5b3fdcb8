#pragma once

#include <optional>

#include "hyperexpert/nn/mlp.hpp"
#include "hyperexpert/ops/arithmetic.hpp"

namespace hyperexpert {

struct MoEExpertOptions {
  Index n_embd = 0;
  Index hidden_mult = 4;
  bool gated = false;
  Index hidden = 0;  // the hidden width; 0 for hidden_mult · n_embd
};

namespace detail {

/// The MLP of a MoEExpert, or of several: with SwiGLU, or else the erf GELU.
template <class B, class T, class Mlp>
Variable<B, T> expert_mlp(Recorder<B>& tape, const Mlp& mlp, const Variable<B, T>& x,
                          bool is_gated) {
  const auto activate = [&](const Variable<B, T>& gate, const Variable<B, T>& up) {
    return is_gated ? gated<GatedBy<Silu>>(tape, gate, up) : gelu(tape, up);
  };
  return mlp_output(tape, mlp, mlp_neurons(tape, mlp, x, is_gated, activate));
}

}  // namespace detail

/// y = fc2(gelu(fc1(x))) with the erf GELU or, gated, y = fc2(silu(fc1(x)) ⊙ fc3(x))
/// (Shazeer, "GLU Variants Improve Transformer", 2020).
template <class B, class T>
class MoEExpert : public Layer<MoEExpert<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;

 public:
  static constexpr std::size_t tape_nodes = 5;

  Linear<B, T> fc1;
  Linear<B, T> fc2;
  std::optional<Linear<B, T>> fc3;

  MoEExpert(const MoEExpertOptions& options, Rng& rng)
      : fc1({options.n_embd, hidden(options), false}, rng),
        fc2({hidden(options), options.n_embd, false}, rng) {
    if (options.gated) fc3.emplace(LinearOptions{options.n_embd, hidden(options), false}, rng);
  }

  Value forward(Recorder<B>& tape, const Value& x) const {
    check_input(x.shape());
    return detail::expert_mlp(tape, detail::WholeMlp<B, T>{matrices()}, x, fc3.has_value());
  }

  Tensor<B, T> infer(const Tensor<B, T>& x) const {
    check_input(x.shape());
    return detail::infer_by_token(
        x, [&](auto& tape, const Value& part) { return forward(tape, part); });
  }

  detail::MlpMatrices<B, T> matrices() const { return {&fc1, fc3 ? &*fc3 : &fc1, &fc2}; }

  void visit(auto&& member) const {
    member("fc1", fc1);
    member("fc2", fc2);
    member("fc3", fc3);
  }

 private:
  static Index hidden(const MoEExpertOptions& options) {
    if (options.hidden != 0) return detail::require_positive("MoEExpert", "hidden", options.hidden);
    return Shape{detail::require_positive("MoEExpert", "n_embd", options.n_embd),
                 detail::require_positive("MoEExpert", "hidden_mult", options.hidden_mult)}
        .size();
  }

  void check_input(const Shape& shape) const {
    detail::require_width("MoEExpert", shape, fc1.weight.shape().width());
  }
};

}  // namespace hyperexpert
