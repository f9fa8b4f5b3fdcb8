#pragma once

// How the students train: AdamW, with a rate for each matrix that follows its sizes. The rates were
// tuned at d = 128 and d = 768.

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/distill/students.hpp"

namespace hyperexpert::detail {

/// 1 at width 128, and falling as one over the root.
inline double width_factor(Index width) {
  return std::sqrt(128 / static_cast<double>(std::max<Index>(width, 64)));
}

/// U x sums d · c terms, so past the sizes that were tuned, g_u starts smaller by this factor.
inline float generator_shrink(const Sizes& sizes) {
  return static_cast<float>(
      std::min(1.0, std::sqrt(768.0 * 256 / static_cast<double>(sizes.d * sizes.c))));
}

/// For a module in which student i's parameters are named "i.enc.weight" and so on. Both
/// generators are slowed by `damping`.
inline FitOptions recipe(const std::vector<Candidate>& students, double damping,
                         const DistillOptions& given) {
  AdamWOptions options{.beta2 = 0.99, .eps = 1e-10, .weight_decay = 0.1, .lean = given.lean};
  for (std::size_t i = 0; i < students.size(); ++i) {
    const Sizes& sizes = students[i].sizes;
    const double output = 2 * width_factor(sizes.d);
    const double generated = std::min(1.0, 512 / static_cast<double>(sizes.r * sizes.c));
    for (const auto& [layer, scale] :
         {std::pair{".g_u.", damping * output * 0.2 * std::min(1.0, width_factor(sizes.c))},
          {".g_v.", damping * output * generated},
          {".b_proj.weight", output}}) {
      const std::string prefix = concat(i, layer);
      const auto matches = [prefix](std::string_view name, const Shape&) {
        return name.starts_with(prefix);
      };
      options.groups.push_back({.matches = matches, .lr_scale = scale});
    }
  }
  const double factor = width_factor(students.front().sizes.d);
  options.groups.push_back({is_vector, 0, 2 * factor});
  return {.steps = given.steps,
          .batch = given.batch,
          .lr = given.lr.value_or(5e-3 * factor),
          .seed = given.seed,
          .optimizer = options,
          .buffer_mib = given.buffer_mib,
          .chunk = given.chunk};
}

}  // namespace hyperexpert::detail
