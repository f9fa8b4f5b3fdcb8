#pragma once

// LoRA: Hu and others, "Low-Rank Adaptation of Large Language Models" (2021).

#include <cmath>
#include <vector>

#include "hyperexpert/nn/dropout.hpp"
#include "hyperexpert/ops/add_linear.hpp"
#include "hyperexpert/ops/scale.hpp"

namespace hyperexpert::detail {

/// What all of a model's adapters share.
struct AdapterForm {
  Index rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilized = false;

  double scale() const {
    const auto r = static_cast<double>(rank);
    return alpha / (rank_stabilized ? std::sqrt(r) : r);
  }
};

/// Adds scale · b a dropout(x) to a Linear's result. In a bfloat16 model its true weights are
/// floats, and the products read them rounded, as under PyTorch's autocast. So every parameter of
/// a model has one type.
template <class B, class T>
struct Adapter {
  AdapterForm form;
  Parameter<B, T> a;  // [rank, in]
  Parameter<B, T> b;  // [out, rank]
  Dropout<B, T> dropout;

  Adapter(const AdapterForm& of, const Tensor<B, Wide<T>>& down, const Tensor<B, Wide<T>>& up,
          Rng& rng)
      : form(of), a(parameter_of(down)), b(parameter_of(up)), dropout({of.dropout}, rng) {}

  /// It overwrites y.
  Variable<B, T> added_to(Recorder<B>& tape, const Variable<B, T>& y,
                          const Variable<B, T>& x) const {
    const auto h = affine<T>(tape, dropout.forward(tape, x), tape.use(a));
    return add_linear(tape, y, scale(tape, h, form.scale()), tape.use(b));
  }

  /// The true values of a or b. One that was written since the last step counts as written.
  static std::vector<Wide<T>> values_of(const Parameter<B, T>& part) {
    std::vector<Wide<T>> values = adapter_master(part).to_vector();
    const std::vector<T> rounded = part.to_vector();
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (widen(static_cast<T>(values[i])) != widen(rounded[i])) values[i] = widen(rounded[i]);
    }
    return values;
  }

  /// The names are peft's.
  void visit(auto&& member) const {
    member("lora_A.weight", a);
    member("lora_B.weight", b);
    member("lora_dropout", dropout);
  }

 private:
  static Parameter<B, T> parameter_of(const Tensor<B, Wide<T>>& master) {
    Parameter<B, T> parameter(cast<T>(master));
    if constexpr (std::same_as<T, Wide<T>>) {
      adapter_master(parameter) = parameter.value();
    } else {
      adapter_master(parameter) = master;
    }
    return parameter;
  }
};

}  // namespace hyperexpert::detail
