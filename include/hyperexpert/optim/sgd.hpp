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
  MasterWeights<T> weights;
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

struct SgdRule {
  double momentum;

  template <class B, class T>
  SgdUpdate<T> operator()(TrainedParameter<B, T>& p) const {
    using A = Wide<T>;
    return {p.weights(),
            p.gradient(),
            p.moment(0),
            static_cast<A>(p.lr),
            static_cast<A>(momentum),
            static_cast<A>(p.weight_decay)};
  }
};

}  // namespace detail

/// PyTorch's SGD: velocity = momentum · velocity + g + decay · p, then p −= lr · velocity.
class SGD : public Optimizer {
 public:
  using Options = SGDOptions;

  template <class M>
  explicit SGD(const M& module, const Options& options = {}) : Optimizer("SGD", options.lr) {
    detail::require_fraction("SGD", "momentum", options.momentum);
    collect(module, options, [&]<class B, class T>(std::string_view name, Parameter<B, T>& p) {
      add<Wide<T>>(name, p, options, {"velocity"}, detail::SgdRule{options.momentum});
    });
  }
};

}  // namespace hyperexpert
