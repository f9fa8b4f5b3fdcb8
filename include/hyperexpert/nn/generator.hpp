#pragma once

// The part that makes a hyper-expert one: it generates a low-rank expert for each token.

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "hyperexpert/nn/linear.hpp"
#include "hyperexpert/ops/activation.hpp"
#include "hyperexpert/ops/gated_expert.hpp"

namespace hyperexpert {

/// What a generator adds, for a token x with the codes z = gelu(enc(x)) and P[j, k] = G_U[j, k] ·
/// x. The forms have equally many parameters.
enum class GeneratorForm : std::uint8_t {
  reference,  // V gelu(U x), with U = g_u(z) as [r, d] and V = g_v(z) as [d, r]
  gated,      // Σ z[k] P[j, k] G_V[j, k], which keeps all r·c products
};

inline std::string_view to_string(GeneratorForm form) {
  return form == GeneratorForm::gated ? "gated" : "reference";
}

struct GeneratorOptions {
  Index d = 0;  // the model's width
  Index c = 0;  // the number of codes
  Index r = 0;  // the rank that each code has
  GeneratorForm form = GeneratorForm::reference;
  Index top_k = 0;  // a token uses this many of its largest codes; 0 is all
};

namespace detail {

/// The forms lay their weights out differently, so each has its own names, and no loader can take
/// one for the other. For the same reason, a file with a `top_k` has a tensor such as top_k_64.
inline const char* name_of_g_u(GeneratorForm form) {
  return form == GeneratorForm::gated ? "gated_u" : "g_u";
}

inline const char* name_of_g_v(GeneratorForm form) {
  return form == GeneratorForm::gated ? "gated_v" : "g_v";
}

inline constexpr std::string_view top_k_prefix = "top_k_";

/// The number in such a name.
HX_COLD Index top_k_in(std::string_view name) {
  Index k = 0;
  std::from_chars(name.data() + top_k_prefix.size(), name.data() + name.size(), k);
  require(k > 0 && name == concat(top_k_prefix, k), "the tensor '", name,
          "' must have a name like top_k_64");
  return k;
}

HX_COLD void check_top_k(const char* who, GeneratorForm form, Index c, Index top_k) {
  require(top_k == 0 || form == GeneratorForm::gated, who, ": top_k is ", top_k,
          ", but only the gated form takes one: the reference form sums over its codes, and was "
          "measured to do worse without some");
  require(top_k >= 0 && top_k <= c, who, ": top_k is ", top_k, ", but must be from 1 to c = ", c,
          "; leave it out to use all codes");
}

}  // namespace detail

/// An encoder and two generating matrices. GemmaHyperExpert and HyperBlock both have this one.
template <class B, class T>
class Generator {
  using Value = Variable<B, T>;

 public:
  static constexpr std::size_t tape_nodes = 4;

  Linear<B, T> enc;  // [c, d]
  Linear<B, T> g_u;  // [r·d, c], or in the gated form [r·c, d]
  Linear<B, T> g_v;  // [d·r, c], or in the gated form [r·c, d]

  /// g_v starts at zero, so a fresh generator adds nothing.
  HX_COLD Generator(const GeneratorOptions& options, detail::FirstWeights rng)
      : enc({options.d, options.c}, rng),
        g_u(matrix_options(options, detail::initial_deviation), rng),
        g_v(matrix_options(options, 0), rng),
        form_(options.form) {
    set_top_k(options.top_k);
  }

  /// Trains these layers themselves.
  HX_COLD Generator(Linear<B, T> encoder, Linear<B, T> down, Linear<B, T> up, GeneratorForm form,
                    Index top_k)
      : enc(std::move(encoder)), g_u(std::move(down)), g_v(std::move(up)), form_(form) {
    set_top_k(top_k);
  }

  GeneratorForm form() const { return form_; }
  Index top_k() const { return top_k_; }

  /// From now on a token uses this many codes, or all with 0. Files record it.
  HX_COLD void set_top_k(Index top_k) {
    detail::check_top_k("Generator", form_, enc.weight.shape()[0], top_k);
    top_k_ = top_k;
    top_k_name_ = detail::concat(detail::top_k_prefix, top_k);
    top_k_mark_.reset();
    if (top_k > 0) top_k_mark_ = full<B, T>({1}, 1);
  }

  /// z = gelu(enc(x)), all c of them.
  Value codes(Recorder<B>& tape, const Value& x) const { return gelu_tanh(tape, enc(tape, x)); }

  /// rest + what the generated experts make of x[..., d]. `rest` may have no value.
  Value generated(Recorder<B>& tape, const Value& x, const Value& rest = {}) const {
    const Value z = codes(tape, x);
    if (form_ == GeneratorForm::reference)
      return generated_expert(tape, x, z, g_u.weight, g_v.weight, rest);
    return gated_expert(tape, x, z, g_u.weight, g_v.weight, top_k_, rest);
  }

  void visit(auto&& member) const {
    member("enc", enc);
    member(detail::name_of_g_u(form_), g_u);
    member(detail::name_of_g_v(form_), g_v);
    member(top_k_name_, top_k_mark_);
  }

 private:
  static LinearOptions matrix_options(const GeneratorOptions& options, double deviation) {
    const auto [d, c, r, form, top_k] = options;
    if (form == GeneratorForm::gated) return {d, r * c, false, deviation};
    return {c, r * d, false, deviation};
  }

  GeneratorForm form_;
  Index top_k_ = 0;
  std::string top_k_name_;
  std::optional<Tensor<B, T>> top_k_mark_;
};

}  // namespace hyperexpert
