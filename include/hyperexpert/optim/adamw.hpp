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

/// A parameter's two moments, of type M.
template <class B, class T, class M>
class AdamMoments {
 public:
  AdamMoments(const Trained<B, T>& trained, const AdamWOptions& options)
      : m_(trained.parameter.shape()),
        v_(trained.parameter.shape()),
        beta1_(options.beta1),
        beta2_(options.beta2),
        eps_(options.eps) {}

  HX_COLD void expose(Trained<B, T>& trained, OptimizerState& state) const {
    trained.expose(state, std::same_as<M, Wide<T>>);
    state.add(trained.name + ".m", m_);
    state.add(trained.name + ".v", v_);
  }

 protected:
  AdamStep<Wide<T>> formula(const Trained<B, T>& trained, double lr) const {
    const auto wide = [](double value) { return static_cast<Wide<T>>(value); };
    const auto t = static_cast<double>(trained.steps);
    return {wide(1 - lr * trained.weight_decay),
            wide(beta1_),
            wide(beta2_),
            wide(1 - beta1_),
            wide(1 - beta2_),
            wide(lr / (1 - std::pow(beta1_, t))),
            wide(1 / std::sqrt(1 - std::pow(beta2_, t))),
            wide(eps_)};
  }

  M* m() { return m_.mutable_data(); }
  M* v() { return v_.mutable_data(); }

 private:
  Tensor<B, M> m_;
  Tensor<B, M> v_;
  double beta1_;
  double beta2_;
  double eps_;
};

template <class T>
struct AdamUpdate {
  AdamStep<Wide<T>> step;
  Weights<T> weights;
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

template <class B, class T>
struct AdamRule : AdamMoments<B, T, Wide<T>> {
  using AdamMoments<B, T, Wide<T>>::AdamMoments;
  using Body = AdamUpdate<T>;

  Body body(Trained<B, T>& trained, double lr) {
    return {this->formula(trained, lr), trained.weights(), trained.parameter.grad().data(),
            this->m(), this->v()};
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

template <class B>
struct LeanAdamRule : AdamMoments<B, bfloat16, bfloat16> {
  using AdamMoments<B, bfloat16, bfloat16>::AdamMoments;
  using Body = LeanAdamUpdate;

  /// The noise depends on the name and the step alone, so a resumed run repeats it.
  Body body(Trained<B, bfloat16>& trained, double lr) {
    std::uint64_t key = random_bits(0, static_cast<std::uint64_t>(trained.steps));
    for (const char letter : trained.name)
      key = random_bits(key, static_cast<unsigned char>(letter));
    return {this->formula(trained, lr),
            trained.parameter.value().mutable_data(),
            trained.parameter.grad().data(),
            this->m(),
            this->v(),
            key};
  }
};

}  // namespace detail

/// PyTorch's AdamW, in one pass over memory:
///
///   m = β₁ m + (1 − β₁) g,  v = β₂ v + (1 − β₂) g²
///   p = (1 − lr · decay) p − lr / (1 − β₁ᵗ) · m / (√(v / (1 − β₂ᵗ)) + eps)
class AdamW : public Optimizer {
 public:
  using Options = AdamWOptions;

  template <class M>
  HX_COLD explicit AdamW(const M& module, const Options& options = {})
      : Optimizer("AdamW", options.lr) {
    detail::require_fraction("AdamW", "beta1", options.beta1);
    detail::require_fraction("AdamW", "beta2", options.beta2);
    detail::require_rate("AdamW", "eps", options.eps);
    collect(module, options, options.lean ? 1 : 2,
            [&]<class B, class T>(detail::Trained<B, T> trained) {
              if constexpr (std::same_as<T, bfloat16>) {
                using Lean = detail::ElementwiseUpdater<B, T, detail::LeanAdamRule<B>>;
                if (options.lean) return updater<Lean>().add(std::move(trained), options);
              }
              updater<detail::ElementwiseUpdater<B, T, detail::AdamRule<B, T>>>().add(
                  std::move(trained), options);
            });
  }
};

}  // namespace hyperexpert
