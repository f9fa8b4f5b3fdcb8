#pragma once

// The rates of each kind of student. The reference form's were tuned at d = 128 and 768. The gated
// form's and the dense MLPs' were tuned alike, a matrix at a time, at d = 576 and 1024.

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "hyperexpert/distill/students.hpp"

namespace hyperexpert::detail {

/// 1 at width 128, and falling as one over the root.
inline double width_factor(Index width) {
  return std::sqrt(128 / static_cast<double>(std::max<Index>(width, 64)));
}

/// 1 up to the size `tuned`, and then falling as one over the root.
inline double past(double tuned, Index size) {
  return std::min(1.0, std::sqrt(tuned / static_cast<double>(size)));
}

/// The reference form's U x sums d · c terms, so in a large expert g_u starts smaller.
inline float generator_shrink(const Sizes& sizes) {
  if (sizes.form == GeneratorForm::gated) return 1;
  return static_cast<float>(past(768.0 * 256, sizes.d * sizes.c));
}

/// Multiples of 0.005 · width_factor(d).
struct Rates {
  double inputs;  // enc and b_fc
  double g_u;
  double g_v;
  double b_proj;
  double biases;
};

/// The reference form's generated term grows as x³ and the gated form's as x², so `damping` slows
/// both matrices of the first, and one of the second.
inline Rates rates_of(const Candidate& student, double damping) {
  const Sizes& sizes = student.sizes;
  if (student.role == Role::plain_mlp && !student.at_expert_rates)
    return {2, 0, 0, 6 * past(2048, sizes.b), 6};
  if (sizes.form == GeneratorForm::gated) {
    const double neurons = past(1024, sizes.r * sizes.c);
    return {2, damping * 4, neurons, 2 * past(2048, std::max<Index>(sizes.b, 1)), 6};
  }
  const double output = 2 * width_factor(sizes.d);
  const double generated = std::min(1.0, 512 / static_cast<double>(sizes.r * sizes.c));
  return {1, damping * output * 0.2 * std::min(1.0, width_factor(sizes.c)),
          damping * output * generated, output, output};
}

/// The baselines share the expert's.
inline AdamWOptions optimizer_for(const DistillOptions& given) {
  if (given.form == GeneratorForm::reference)
    return {.beta2 = 0.99, .eps = 1e-10, .weight_decay = 0.1, .lean = given.lean};
  const double decay = 0.3 * past(500, given.steps);
  return {.beta1 = 0.8, .beta2 = 0.95, .eps = 1e-10, .weight_decay = decay, .lean = given.lean};
}

/// For a module in which student i's parameters are named "i.enc.weight" and so on. The first
/// student's `inputs` rate is the run's `lr`.
inline FitOptions recipe(const std::vector<Candidate>& students, double damping,
                         const DistillOptions& given) {
  AdamWOptions options = optimizer_for(given);
  const double unit = rates_of(students.front(), damping).inputs;
  for (std::size_t index = 0; const Candidate& student : students) {
    const std::string own = concat(index++, '.');
    const Sizes& sizes = student.sizes;
    const Rates rates = rates_of(student, damping);
    const auto add = [&](const std::string& part, double rate) {
      const auto matches = [prefix = own + part](std::string_view name, const Shape&) {
        return name.starts_with(prefix);
      };
      options.groups.push_back({.matches = matches, .lr_scale = rate / unit});
    };
    add("enc.weight", rates.inputs);
    add("b_fc.weight", rates.inputs);
    add(name_of_g_u(sizes.form), rates.g_u);
    add(name_of_g_v(sizes.form), rates.g_v);
    add("b_proj.weight", rates.b_proj);
    add("", rates.biases);
    options.groups.back().weight_decay = 0;
  }
  return {.steps = given.steps,
          .batch = given.batch,
          .lr = given.lr.value_or(5e-3 * width_factor(students.front().sizes.d) * unit),
          .seed = given.seed,
          .optimizer = options,
          .buffer_mib = given.buffer_mib,
          .chunk = given.chunk};
}

}  // namespace hyperexpert::detail
