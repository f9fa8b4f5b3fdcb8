#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "hyperexpert/nn/hyper_block.hpp"
#include "hyperexpert/optim/adamw.hpp"
#include "hyperexpert/train/student_steps.hpp"
#include "hyperexpert/walk/predicted_kl.hpp"

namespace hyperexpert {

struct RefineOptions {
  double passes = 2;  // over the cache's training rows
  Index batch = 512;  // tokens that a dense MLP sees in a step; an MoE block takes more
  /// The peak rate, relative to each tensor's RMS, for a student that is no better than no block.
  /// It falls with the root of the student's error, so that a good start is not shaken apart. An
  /// MoE block takes as little as a third of it.
  double lr = 0.045;
  std::uint64_t seed = 0;
};

/// Predicted KL on the cache's held-out rows.
struct Refined {
  double without = 0;  // with no block at all
  double before = 0;
  double after = 0;
};

namespace detail {

template <class B, class T>
double root_mean_square(const Tensor<B, T>& tensor) {
  const auto values = copy_to<EigenCpu>(cast<float>(tensor));
  return std::sqrt(as_vector(values.data(), values.size()).squaredNorm() /
                   static_cast<float>(values.size()));
}

/// A teacher's tensors differ in size by orders of magnitude, so each gets a rate in its own units.
/// One that starts at zero gets those of the teacher's output matrices.
template <class B, class T>
std::vector<ParameterGroup> relative_rates(const HyperBlock<B, T>& student) {
  double output_size = 0;
  for (const auto& mlp : student.mlps) {
    if (mlp.width() > 0)
      output_size = std::max(output_size, root_mean_square(mlp.down.weight.value()));
  }
  std::vector<ParameterGroup> groups;
  for_each_parameter(student, [&](std::string_view name, const auto& parameter) {
    double size = root_mean_square(parameter.value());
    if (size == 0) size = output_size > 0 ? output_size : initial_deviation;
    // The router's gradient does not see that it also moves tokens to other experts.
    if (name.starts_with("router.")) size /= 10;
    const auto is_own = [own = std::string(name)](std::string_view other, const Shape& /*shape*/) {
      return other == own;
    };
    groups.push_back({.matches = is_own, .lr_scale = size});
  });
  return groups;
}

template <class T>
struct Interpolate {
  const T* from;
  const T* to;
  Wide<T> share;
  T* out;

  HX_KERNEL void operator()(Index i) const {
    out[i] = static_cast<T>(widen(from[i]) + share * (widen(to[i]) - widen(from[i])));
  }
};

/// Leaves a trained student at the best of a few points on the line back to its `start`, and
/// returns the loss there. Part of what training changes is noise, whose cost falls with the square
/// of the share that is kept, and so faster than the gain does (as in Wortsman and others, 2022).
template <class B, class T, class Measure>
double step_back(const HyperBlock<B, T>& student, const NamedTensors<B, T>& start,
                 double loss_at_start, const Measure& measure) {
  const NamedTensors<B, T> trained = cloned(student.tensors());
  const auto keep = [&](double share) {
    for (auto& [name, tensor] : student.tensors()) {
      // What is not kept may not be finite.
      const T* to = (share > 0 ? trained : start).at(name).data();
      for_each_element<B>(tensor.size(),
                          Interpolate<T>{start.at(name).data(), to, static_cast<Wide<T>>(share),
                                         tensor.mutable_data()});
    }
  };
  double best_share = 0;
  double least = loss_at_start;
  for (const double share : {1.0, 0.6, 0.35, 0.15}) {
    keep(share);
    if (const double loss = measure(); loss < least) {
      best_share = share;
      least = loss;
    } else if (best_share > 0) {
      break;
    }
  }
  keep(best_share);
  return least;
}

}  // namespace detail

/// Trains all of a student that starts from its teacher's weights, on the predicted KL. It keeps
/// the share of the change that does best on the held-out rows, which may be none.
template <class B, class T>
Refined refine(const HyperBlock<B, T>& student, const Cache& cache, const PredictedKl<B, T>& loss,
               const RefineOptions& options = {}, const TrainCallbacks& callbacks = {}) {
  detail::require_rate("refine", "passes", options.passes);
  detail::require_positive("refine", "batch", options.batch);
  require(options.lr > 0 && std::isfinite(options.lr),
          "refine: lr must be finite and above 0, but is ", options.lr);
  const auto measure = [&] {
    return loss.held_out(cache, [&](auto& tape, const auto& x) { return student(tape, x); });
  };
  Refined kl{loss.held_out(cache, [](auto& /*tape*/, const auto& x) { return x; }), measure()};
  kl.after = kl.before;

  const Index rows = Split(cache.rows()).training_count();
  const Index spread = student.router ? student.router->experts() / student.form.top_k : 1;
  const Index batch =
      std::min(options.batch * std::clamp<Index>(spread / 2, 1, 8), detail::ceil_div(rows, 16));
  const auto steps =
      static_cast<Index>(options.passes * static_cast<double>(rows) / static_cast<double>(batch));
  // A router with no expert left changes nothing, and so has no gradient.
  const bool has_neurons =
      student.generator || std::any_of(student.mlps.begin(), student.mlps.end(),
                                       [](const auto& mlp) { return mlp.width() > 0; });
  if (steps == 0 || kl.before == 0 || !has_neurons) return kl;

  const NamedTensors<B, T> start = detail::cloned(student.tensors());
  // An expert sees few tokens for its size. At a dense block's rate, granite's get worse.
  const double lr = options.lr / static_cast<double>(std::min<Index>(spread, 3));
  const double peak = lr * std::sqrt(std::min(kl.before / kl.without, 1.0));
  {  // The optimizer's memory is free again before step_back takes a copy.
    AdamW optimizer(student, {.beta2 = 0.99,
                              .eps = 1e-14,
                              .weight_decay = 0,
                              .groups = detail::relative_rates(student)});
    const Communicator alone;
    detail::BatchGradients<B, T, HyperBlock<B, T>, PredictedKl<B, T>> gradients(
        student, cache, {.batch = batch, .seed = options.seed, .steps = steps}, loss, alone);
    const auto rate = [&](Index step) { return peak * detail::rate_fraction(step, steps); };
    detail::take_steps(student, optimizer, {steps, rate, std::ref(gradients)}, 0, "student",
                       callbacks, alone, [](auto&&...) {});
  }
  kl.after = detail::step_back(student, start, kl.before, measure);
  return kl;
}

}  // namespace hyperexpert
