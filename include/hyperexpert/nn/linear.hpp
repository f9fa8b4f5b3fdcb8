#pragma once

#include <optional>

#include "hyperexpert/nn/adapter.hpp"
#include "hyperexpert/nn/layer.hpp"
#include "hyperexpert/ops/linear.hpp"

namespace hyperexpert {

namespace detail {

/// Where a new layer's matrices come from: an Rng or, for a loader that will overwrite them,
/// nowhere.
class FirstWeights {
 public:
  FirstWeights() = default;
  FirstWeights(Rng& rng) : rng_(&rng) {}

  template <class B, class T>
  Tensor<B, T> draw(const Shape& shape, double deviation) const {
    if (rng_ == nullptr) return Tensor<B, T>::uninitialized(shape);
    return deviation == 0 ? zeros<B, T>(shape) : randn<B, T>(shape, *rng_, deviation);
  }

 private:
  Rng* rng_ = nullptr;
};

}  // namespace detail

struct LinearOptions {
  Index in_features = 0;
  Index out_features = 0;
  bool bias = true;
  double deviation = detail::initial_deviation;  // of the first weights; the bias starts at zero
};

/// y[..., out] = x[..., in] · weightᵀ + bias
template <class B, class T>
class Linear : public Layer<Linear<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

 public:
  static constexpr std::size_t tape_nodes = 1;

  Parameter<B, T> weight;                        // [out, in]
  std::optional<Parameter<B, T>> bias;           // [out]
  std::optional<detail::Adapter<B, T>> adapter;  // of a Decoder's, after `add_lora`

  HX_COLD Linear(const LinearOptions& options, detail::FirstWeights rng)
      : weight(initial_weight(options, rng)) {
    if (options.bias) bias.emplace(zeros<B, T>({options.out_features}));
  }

  /// Trains these tensors themselves.
  Linear(const Tensor<B, T>& weights, const std::optional<Tensor<B, T>>& biases) : weight(weights) {
    if (biases) bias.emplace(*biases);
  }

  /// A residual, if given, is added in the same pass.
  Variable<B, T> forward(Recorder<B>& tape, const Variable<B, T>& x,
                         const Variable<B, T>& residual = {}) const {
    const auto y = detail::affine<T>(tape, x, tape.use(weight),
                                     bias ? tape.use(*bias) : Variable<B, T>{}, residual);
    return adapter ? adapter->added_to(tape, y, x) : y;
  }

  void visit(auto&& member) const {
    member("weight", weight);
    member("bias", bias);
    member("", adapter);
  }

 private:
  static Tensor<B, T> initial_weight(const LinearOptions& options, detail::FirstWeights rng) {
    const Shape shape{detail::require_positive("Linear", "out_features", options.out_features),
                      detail::require_positive("Linear", "in_features", options.in_features)};
    return rng.draw<B, T>(shape, options.deviation);
  }
};

}  // namespace hyperexpert
