#pragma once

#include <vector>

#include "hyperexpert/optim/optimizer.hpp"

namespace hyperexpert {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  std::vector<ParameterGroup> groups{};
};

namespace detail {

template <class T>
struct SgdUpdate {
  Weights<T> weights;
  const T* gradient;
  Wide<T>* velocity;
  Wide<T> lr;
  Wide<T> momentum;
  Wide<T> decay;

  HX_KERNEL void operator()(Index i) const {
    const Wide<T> weight = weights.get(i);
    const Wide<T> direction = momentum * velocity[i] + widen(gradient[i]) + decay * weight;
    velocity[i] = direction;
    weights.set(i, weight - lr * direction);
  }
};

template <class B, class T>
class SgdRule {
 public:
  using Body = SgdUpdate<T>;

  SgdRule(const Trained<B, T>& trained, const SGDOptions& options)
      : velocity_(trained.parameter.shape()), momentum_(options.momentum) {}

  Body body(Trained<B, T>& trained, double lr) {
    using A = Wide<T>;
    return {trained.weights(),         trained.parameter.grad().data(),
            velocity_.mutable_data(),  static_cast<A>(lr),
            static_cast<A>(momentum_), static_cast<A>(trained.weight_decay)};
  }

  void expose(Trained<B, T>& trained, OptimizerState& state) const {
    trained.expose(state);
    state.add(trained.name + ".velocity", velocity_);
  }

 private:
  Tensor<B, Wide<T>> velocity_;
  double momentum_;
};

}  // namespace detail

/// PyTorch's SGD: velocity = momentum · velocity + g + decay · p, then p −= lr · velocity.
class SGD : public Optimizer {
 public:
  using Options = SGDOptions;

  template <class M>
  explicit SGD(const M& module, const Options& options = {}) : Optimizer("SGD", options.lr) {
    detail::require_fraction("SGD", "momentum", options.momentum);
    collect(module, options, 1, [&]<class B, class T>(detail::Trained<B, T> trained) {
      updater<detail::ElementwiseUpdater<B, T, detail::SgdRule<B, T>>>().add(std::move(trained),
                                                                             options);
    });
  }
};

}  // namespace hyperexpert
