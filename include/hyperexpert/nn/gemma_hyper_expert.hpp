#pragma once

#include <optional>
#include <string>

#include "hyperexpert/nn/linear.hpp"
#include "hyperexpert/ops/activation.hpp"
#include "hyperexpert/ops/generated_expert.hpp"
#include "hyperexpert/ops/rms_norm.hpp"

namespace hyperexpert {

struct GemmaHyperExpertOptions {
  Index d = 0;  // the model's width
  Index c = 0;  // the width of the code that the generators read
  Index r = 0;  // the rank of the generated expert
  Index b = 0;  // the base's hidden width
  /// Both branches read u / √(mean(u²) + 1e-5) with u = x ⊙ input_scale; the residual carries x.
  bool normalize = false;

  bool operator==(const GemmaHyperExpertOptions&) const = default;
};

/// The parameters of a GemmaHyperExpert: encoder, two generators and base.
constexpr Index expert_params(Index d, Index c, Index r, Index b) {
  return (d + 1) * c + 2 * r * d * c + (d + 1) * b + (b + 1) * d;
}

/// Stands in for a transformer's feed-forward or MoE block, residual included. For x[..., d]:
///
///   z = gelu(enc(x)),  U = g_u(z) as [r, d],  V = g_v(z) as [d, r]
///   y = x + b_proj(gelu(b_fc(x))) + V gelu(U x)
///
/// GELU is the tanh form. g_v and b_proj start at zero, so a fresh expert returns its input.
template <class B, class T>
class GemmaHyperExpert : public Layer<GemmaHyperExpert<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

  using Value = Variable<B, T>;
  GemmaHyperExpertOptions options_;

 public:
  using Options = GemmaHyperExpertOptions;
  static constexpr std::size_t tape_nodes = 7;
  static constexpr double normalize_eps = 1e-5;

  Linear<B, T> enc;
  Linear<B, T> g_u;
  Linear<B, T> g_v;
  Linear<B, T> b_fc;
  Linear<B, T> b_proj;
  std::optional<Tensor<B, T>> input_scale;  // [d], not trained; only with `normalize`

  GemmaHyperExpert(const Options& options, Rng& rng)
      : options_(checked(options)),
        enc({options.d, options.c}, rng),
        g_u({options.c, options.r * options.d, false}, rng),
        g_v({options.c, options.d * options.r, false, 0}, rng),
        b_fc({options.d, options.b}, rng),
        b_proj({options.b, options.d, true, 0}, rng) {
    if (options.normalize) input_scale = full<B, T>({options.d}, 1);
  }

  const Options& options() const { return options_; }

  Value forward(Recorder<B>& tape, const Value& x) const {
    return branches(tape, branch_input(tape, x), x);
  }

  /// y − x, without the rounding that adding x and taking it away again would bring.
  template <Operand X>
  Value change(Recorder<B>& tape, const X& x) const {
    return branches(tape, branch_input(tape, tape.use(x)), {});
  }

  /// The dense branch alone: b_proj(gelu(b_fc(x))).
  template <Operand X>
  Value base(Recorder<B>& tape, const X& x) const {
    return dense(tape, branch_input(tape, tape.use(x)), {});
  }

  Tensor<B, T> base(const Tensor<B, T>& x) const {
    check_input(x.shape());
    return detail::infer_by_token(x,
                                  [&](auto& tape, const Value& part) { return base(tape, part); });
  }

  Tensor<B, T> infer(const Tensor<B, T>& x) const {
    check_input(x.shape());
    return detail::infer_by_token(
        x, [&](auto& tape, const Value& part) { return forward(tape, part); });
  }

  void visit(auto&& member) const {
    member("enc", enc);
    member("g_u", g_u);
    member("g_v", g_v);
    member("b_fc", b_fc);
    member("b_proj", b_proj);
    member("input_scale", input_scale);
  }

  Metadata metadata() const {
    return {{"d", std::to_string(options_.d)},
            {"c", std::to_string(options_.c)},
            {"r", std::to_string(options_.r)},
            {"b", std::to_string(options_.b)}};
  }

 private:
  static Options checked(const Options& options) {
    const auto size = [](const char* name, Index value) {
      return static_cast<double>(detail::require_positive("GemmaHyperExpert", name, value));
    };
    const double d = size("d", options.d);
    const double c = size("c", options.c);
    const double r = size("r", options.r);
    const double b = size("b", options.b);
    // expert_params, in a type that cannot overflow
    const double count = (d + 1) * (c + b) + d * (2 * r * c + b + 1);
    detail::require_memory<B>("GemmaHyperExpert", count * sizeof(T));
    return options;
  }

  void check_input(const Shape& shape) const {
    detail::require_width("GemmaHyperExpert", shape, options_.d);
  }

  Value branch_input(Recorder<B>& tape, const Value& x) const {
    check_input(x.shape());
    if (!input_scale) return x;
    return detail::normalize_rows<detail::NormWeight::before>(tape, x, tape.use(*input_scale),
                                                              normalize_eps);
  }

  Value dense(Recorder<B>& tape, const Value& u, const Value& residual) const {
    return b_proj.forward(tape, gelu_tanh(tape, b_fc(tape, u)), residual);
  }

  Value branches(Recorder<B>& tape, const Value& u, const Value& residual) const {
    const Value rest = dense(tape, u, residual);
    const Value z = gelu_tanh(tape, enc(tape, u));
    return detail::generated_expert(tape, u, z, tape.use(g_u.weight), tape.use(g_v.weight), rest);
  }
};

}  // namespace hyperexpert
