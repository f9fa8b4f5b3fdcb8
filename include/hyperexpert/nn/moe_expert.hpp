#pragma once

#include <optional>

#include "hyperexpert/nn/linear.hpp"
#include "hyperexpert/ops/activation.hpp"
#include "hyperexpert/ops/arithmetic.hpp"

namespace hyperexpert {

struct MoEExpertOptions {
  Index n_embd = 0;
  Index hidden_mult = 4;
  bool gated = false;
  Index hidden = 0;  // the hidden width; 0 for hidden_mult · n_embd
};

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
    const Value up = fc1(tape, x);
    return fc2(tape, fc3 ? multiply(tape, silu(tape, up), (*fc3)(tape, x)) : gelu(tape, up));
  }

  Tensor<B, T> infer(const Tensor<B, T>& x) const {
    check_input(x.shape());
    return detail::infer_by_token(
        x, [&](auto& tape, const Value& part) { return forward(tape, part); });
  }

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
