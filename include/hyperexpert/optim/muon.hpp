#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "hyperexpert/core/kernels/primitives.hpp"
#include "hyperexpert/ops/squared_error.hpp"
#include "hyperexpert/optim/adamw.hpp"

namespace hyperexpert {

struct MuonOptions {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  Index ns_steps = 5;  // of the Newton-Schulz iteration
  std::vector<ParameterGroup> groups{};
  /// Picks matrices that AdamW should train after all, as suits embeddings and output heads.
  std::function<bool(std::string_view name, const Shape& shape)> use_adamw{};
  double beta1 = 0.9;  // AdamW's
  double beta2 = 0.999;
  double eps = 1e-8;
};

namespace detail {

/// Updates the momentum, and writes the direction to orthogonalise.
template <class T>
struct MuonDirection {
  const T* gradient;
  Wide<T>* velocity;
  Wide<T>* direction;
  Wide<T> momentum;
  bool nesterov;

  HX_KERNEL void operator()(Index i) const {
    const Wide<T> next = momentum * velocity[i] + widen(gradient[i]);
    velocity[i] = next;
    direction[i] = select(nesterov, widen(gradient[i]) + momentum * next, next);
  }
};

/// A Frobenius norm of 1 brings all singular values into the range where the iteration converges.
template <class T>
struct MuonNormalize {
  T* out;
  const Wide<T>* direction;
  const Wide<T>* energy;

  HX_KERNEL void operator()(Index i) const {
    const auto least = static_cast<Wide<T>>(1e-14);
    out[i] = static_cast<T>(direction[i] / square_root(select(*energy < least, least, *energy)));
  }
};

/// square = 3.4445 I − 4.775 gram + 2.0315 square: Keller Jordan's quintic, which lifts small
/// singular values quickly and leaves all of them near 1.
template <class T>
struct MuonPolynomial {
  const T* gram;
  T* square;
  Index size;

  HX_KERNEL void operator()(Index row, Index column) const {
    using A = Wide<T>;
    const Index i = row * size + column;
    square[i] = static_cast<T>(select(row == column, static_cast<A>(3.4445), A{0}) -
                               static_cast<A>(4.775) * widen(gram[i]) +
                               static_cast<A>(2.0315) * widen(square[i]));
  }
};

template <class T>
struct MuonUpdate {
  MasterWeights<T> weights;
  const T* step;
  Wide<T> keep;
  Wide<T> rate;

  HX_KERNEL void operator()(Index i) const {
    weights.set(i, keep * weights.get(i) - rate * widen(step[i]));
  }
};

/// Iterates on x[rows, columns], over the Gram matrix of its shorter side. The result is scratch.
template <class B, class T>
const T* orthogonalize(Recorder<B>& scratch, T* x, Index rows, Index columns, Index steps) {
  const Index side = smaller(rows, columns);
  const bool wide = rows <= columns;
  T* gram = workspace<T>(scratch, side * side);
  T* factor = workspace<T>(scratch, side * side);
  T* next = workspace<T>(scratch, rows * columns);
  for (Index step = 0; step < steps; ++step, std::swap(x, next)) {
    multiply_matrices<B>(Product<T>{
        side, side, wide ? columns : rows, {x, columns, !wide}, {x, columns, wide}, gram, side});
    const Factor<T> square = matrix(gram, side);
    multiply_matrices<B>(Product<T>{side, side, side, square, square, factor, side});
    for_each_cell<B>(side, side, MuonPolynomial<T>{gram, factor, side});
    const Factor<T> by = matrix(factor, side);
    const Factor<T> old = matrix(x, columns);
    multiply_matrices<B>(
        Product<T>{rows, columns, side, wide ? by : old, wide ? old : by, next, columns});
  }
  return x;
}

struct MuonRule {
  double momentum;
  bool nesterov;
  Index ns_steps;

  template <class B, class T>
  void operator()(TrainedParameter<B, T>& p) const {
    using A = Wide<T>;
    Recorder<B>& scratch = inference_recorder<B>();
    const Scope<B> scope(scratch);
    const Index rows = p.parameter.shape()[0];
    const Index columns = p.parameter.shape()[1];
    const Index size = rows * columns;
    A* direction = workspace<A>(scratch, size);
    A* energy = workspace<A>(scratch, 1);
    T* x = workspace<T>(scratch, size);
    for_each_element<B>(size, MuonDirection<T>{p.gradient(), p.moment(0), direction,
                                               static_cast<A>(momentum), nesterov});
    sum_elements(scratch, size, Square<A>{direction}, 1, energy);
    for_each_element<B>(size, MuonNormalize<T>{x, direction, energy});
    const T* step = orthogonalize(scratch, x, rows, columns, ns_steps);
    const double rate = p.lr * 0.2 * std::sqrt(static_cast<double>(std::max(rows, columns)));
    for_each_element<B>(size,
                        MuonUpdate<T>{p.weights(), step, static_cast<A>(1 - p.lr * p.weight_decay),
                                      static_cast<A>(rate)});
  }
};

}  // namespace detail

/// Muon (Jordan and others, 2024) for matrices [rows, columns], and AdamW for all other parameters,
/// at one rate (Liu and others, "Muon is Scalable for LLM Training", 2025):
///
///   m = momentum · m + g,  o = orthogonalize(g + momentum · m), or of m without `nesterov`
///   p = (1 − lr · decay) p − lr · 0.2 √max(rows, columns) · o
///
/// That is PyTorch's Muon with adjust_lr_fn="match_rms_adamw", but iterating in the model's type.
class Muon : public Optimizer {
 public:
  using Options = MuonOptions;

  template <class M>
  explicit Muon(const M& model, const Options& options = {}) : Optimizer("Muon", options.lr) {
    detail::require_fraction("Muon", "momentum", options.momentum);
    detail::require_positive("Muon", "ns_steps", options.ns_steps);
    const detail::AdamRule adam("Muon", options);
    const detail::MuonRule muon{options.momentum, options.nesterov, options.ns_steps};
    collect(model, options, [&]<class B, class T>(std::string_view name, Parameter<B, T>& p) {
      if (p.shape().rank() == 2 && !(options.use_adamw && options.use_adamw(name, p.shape())))
        return add<Wide<T>>(name, p, options, {"momentum"}, muon);
      add<Wide<T>>(name, p, options, {"m", "v"}, adam);
    });
  }
};

}  // namespace hyperexpert
