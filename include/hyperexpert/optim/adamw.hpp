#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "hyperexpert/optim/optimizer.hpp"

namespace hyperexpert {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  std::vector<ParameterGroup> groups{};
  /// For bfloat16 parameters: no master copy, bfloat16 moments, and stochastic rounding of all
  /// three. Training then takes 8 bytes a parameter, not 16.
  bool lean = false;
};

namespace detail {

/// One step's formula for one parameter.
template <class A>
struct AdamStep {
  A keep;  // 1 − lr · decay
  A beta1;
  A beta2;
  A rest1;  // 1 − β₁, taken in double
  A rest2;
  A rate;        // lr / (1 − β₁ᵗ)
  A correction;  // 1 / √(1 − β₂ᵗ)
  A eps;

  HX_KERNEL void operator()(A gradient, A& weight, A& m, A& v) const {
    m = beta1 * m + rest1 * gradient;
    v = beta2 * v + rest2 * gradient * gradient;
    weight = keep * weight - rate * m / (square_root(v) * correction + eps);
  }
};

template <class T>
struct AdamUpdate {
  AdamStep<Wide<T>> step;
  MasterWeights<T> weights;
  const T* gradient;
  Wide<T>* m;
  Wide<T>* v;

  HX_KERNEL void operator()(Index i) const {
    Wide<T> weight = weights.get(i);
    Wide<T> first = m[i];
    Wide<T> second = v[i];
    step(widen(gradient[i]), weight, first, second);
    weights.set(i, weight);
    m[i] = first;
    v[i] = second;
  }
};

struct LeanAdamUpdate {
  AdamStep<float> step;
  bfloat16* weights;
  const bfloat16* gradient;
  bfloat16* m;
  bfloat16* v;
  std::uint64_t key;

  /// Rounds up with a probability equal to the dropped fraction, so no small step is lost on
  /// average.
  HX_KERNEL static void store(bfloat16& to, float value, std::uint32_t noise) {
    to.bits =
        static_cast<std::uint16_t>((bit_cast<std::uint32_t>(value) + (noise & 0xffffU)) >> 16);
  }

  HX_KERNEL void operator()(Index i) const {
    float weight = weights[i];
    float first = m[i];
    float second = v[i];
    step(gradient[i], weight, first, second);
    const std::uint32_t noise = random_word(key, i);
    store(weights[i], weight, noise);
    store(m[i], first, noise >> 16);
    store(v[i], second, (noise * 0x9e3779b1U) >> 16);
  }
};

struct AdamRule {
  double beta1;
  double beta2;
  double eps;

  template <class Options>
  AdamRule(const char* optimizer, const Options& options)
      : beta1(options.beta1), beta2(options.beta2), eps(options.eps) {
    require_fraction(optimizer, "beta1", beta1);
    require_fraction(optimizer, "beta2", beta2);
    require_rate(optimizer, "eps", eps);
  }

  template <class B, class T, class Moment>
  auto operator()(TrainedParameter<B, T, Moment>& p) const {
    const auto wide = [](double value) { return static_cast<Wide<T>>(value); };
    const auto t = static_cast<double>(p.steps);
    const AdamStep<Wide<T>> step{wide(1 - p.lr * p.weight_decay),
                                 wide(beta1),
                                 wide(beta2),
                                 wide(1 - beta1),
                                 wide(1 - beta2),
                                 wide(p.lr / (1 - std::pow(beta1, t))),
                                 wide(1 / std::sqrt(1 - std::pow(beta2, t))),
                                 wide(eps)};
    if constexpr (std::same_as<Moment, Wide<T>>) {
      return AdamUpdate<T>{step, p.weights(), p.gradient(), p.moment(0), p.moment(1)};
    } else {
      // The noise depends on the name and the step alone, so a resumed run repeats it.
      std::uint64_t key = random_bits(0, static_cast<std::uint64_t>(p.steps));
      for (const char letter : p.name) key = random_bits(key, static_cast<unsigned char>(letter));
      T* weights = p.parameter.value().mutable_data();
      return LeanAdamUpdate{step, weights, p.gradient(), p.moment(0), p.moment(1), key};
    }
  }
};

}  // namespace detail

/// AdamW (Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019), as PyTorch has it,
/// in one pass over memory:
///
///   m = β₁ m + (1 − β₁) g,  v = β₂ v + (1 − β₂) g²
///   p = (1 − lr · decay) p − lr / (1 − β₁ᵗ) · m / (√(v / (1 − β₂ᵗ)) + eps)
class AdamW : public Optimizer {
 public:
  using Options = AdamWOptions;

  template <class M>
  __attribute__((cold)) explicit AdamW(const M& module, const Options& options = {});
};

template <class M>
AdamW::AdamW(const M& module, const Options& options) : Optimizer("AdamW", options.lr) {
  const detail::AdamRule rule("AdamW", options);
  collect(module, options, [&]<class B, class T>(std::string_view name, Parameter<B, T>& p) {
    if (options.lean) return add<T>(name, p, options, {"m", "v"}, rule);
    add<Wide<T>>(name, p, options, {"m", "v"}, rule);
  });
}

}  // namespace hyperexpert
