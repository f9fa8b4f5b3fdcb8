#pragma once

// The norms and MLPs of a HyperBlock.

#include <optional>
#include <string>

#include "hyperexpert/nn/block_form.hpp"
#include "hyperexpert/nn/mlp.hpp"
#include "hyperexpert/ops/arithmetic.hpp"
#include "hyperexpert/ops/by_row.hpp"
#include "hyperexpert/ops/rms_norm.hpp"

namespace hyperexpert::detail {

/// A teacher's norm. One that the block lacks changes nothing.
template <class B, class T>
class FixedNorm {
 public:
  /// `kind` is none for a norm that is there only if its weight is.
  FixedNorm(BlockTensors<B, T>& tensors, const std::string& part, const BlockForm& form,
            InputNorm kind = InputNorm::none)
      : kind_(kind == InputNorm::none && tensors.has(part) ? InputNorm::rms : kind),
        weight_(tensors.take(part + ".weight", {form.d})),
        bias_(tensors.take(part + ".bias", {form.d})),
        ones_(full<B, T>({form.d}, 1)),
        offset_(form.norm_offset),
        eps_(form.eps) {}

  explicit operator bool() const { return kind_ != InputNorm::none; }

  /// What each channel is multiplied by, [d].
  Variable<B, T> gains(Recorder<B>& tape) const {
    return weight_ ? add(tape, scale(tape, ones_, offset_), weight_.on(tape)) : tape.use(ones_);
  }

  Variable<B, T> operator()(Recorder<B>& tape, const Variable<B, T>& x) const {
    if (!*this) return x;
    const auto rows = kind_ == InputNorm::layer ? center_rows(tape, x) : x;
    const auto u = weight_ ? rms_norm(tape, rows, weight_.on(tape), eps_, offset_)
                           : rms_norm(tape, rows, tape.use(ones_), eps_);
    return bias_ ? add(tape, u, bias_.on(tape)) : u;
  }

  void make_parameters() {
    weight_.make_parameter();
    bias_.make_parameter();
  }

  void visit(auto&& member) const {
    member("weight", weight_);
    member("bias", bias_);
  }

 private:
  InputNorm kind_;
  BlockVector<B, T> weight_;
  BlockVector<B, T> bias_;
  Tensor<B, T> ones_;
  double offset_;
  double eps_;
};

/// The hidden layer from an MLP's projections: act(gate) ⊙ up, or act(up) with no gate.
template <class B, class T>
Variable<B, T> neurons(Recorder<B>& tape, Activation kind, const Variable<B, T>& gate,
                       const Variable<B, T>& up) {
  const auto with = [&]<class Function>(Function /*tag*/) {
    return gate.has_value() ? gated<GatedBy<Function>>(tape, gate, up)
                            : activation<Function>(tape, "neurons", up);
  };
  if (kind == Activation::silu) return with(Silu{});
  if (kind == Activation::gelu) return with(ErfGelu{});
  if (kind == Activation::gelu_tanh) return with(TanhGelu{});
  return kind == Activation::relu ? with(Relu{}) : gated<ClampedSilu>(tape, gate, up);
}

/// The matrices of a block's base, or of one of its experts. One of width 0 is absent.
template <class B, class T>
struct BlockMlp {
  std::string name;
  Linear<B, T> up;
  Linear<B, T> gate;  // with no rows in a plain MLP
  Linear<B, T> down;

  BlockMlp(BlockTensors<B, T>& tensors, const std::string& part, const BlockForm& form)
      : name(part), up(empty(0, form.d)), gate(empty(0, form.d)), down(empty(form.d, 0)) {
    if (!tensors.has(part + ".up")) return;
    const Index width = tensors.outputs(part + ".up");
    up = tensors.linear(part + ".up", width, form.d);
    down = tensors.linear(part + ".down", form.d, width);
    if (tensors.has(part + ".gate") || form.activation == Activation::clamped_silu)
      gate = tensors.linear(part + ".gate", width, form.d);
  }

  Index width() const { return up.weight.shape()[0]; }
  bool is_gated() const { return gate.weight.size() > 0; }
  MlpMatrices<B, T> matrices() const { return {&gate, &up, &down}; }

  void visit(auto&& member) const {
    if (width() == 0) return;
    if (is_gated()) member("gate", gate);
    member("up", up);
    member("down", down);
  }

 private:
  static Linear<B, T> empty(Index out, Index in) {
    Linear<B, T> none(zeros<B, T>({out, in}), std::nullopt);
    none.weight.set_frozen(true);  // no visitor sees it, and it must not ask for a gradient
    return none;
  }
};

}  // namespace hyperexpert::detail
