#pragma once

// How the students train: AdamW, with a rate for each matrix that follows its sizes. The rates were
// tuned at d = 128 and d = 768; docs/distilling.md has what else was tried.

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/distill/students.hpp"
#include "hyperexpert/optim/adamw.hpp"

namespace hyperexpert::detail {

inline constexpr double max_gradient_norm = 1;

/// 1 at width 128, and falling as one over the root.
inline double narrowness(Index width) {
  return std::sqrt(128 / static_cast<double>(std::max<Index>(width, 64)));
}

inline double peak_rate(Index d, const DistillOptions& options) {
  return options.lr.value_or(5e-3 * narrowness(d));
}

/// Of the peak rate: up over a twentieth of the steps, or more of a short run, then straight to 0.
inline double rate_fraction(Index step, Index steps) {
  const Index warmup = std::max(steps / 20, std::clamp<Index>(steps / 4, 1, 20));
  return step < warmup ? static_cast<double>(step + 1) / static_cast<double>(warmup)
                       : static_cast<double>(steps - step) / static_cast<double>(steps - warmup);
}

/// U x sums d · c terms, so past the sizes that were tuned, g_u starts smaller by this factor.
inline float generator_shrink(const Sizes& sizes) {
  return static_cast<float>(
      std::min(1.0, std::sqrt(768.0 * 256 / static_cast<double>(sizes.d * sizes.c))));
}

/// For a module in which student i's parameters are named "i.enc.weight" and so on. Both
/// generators are slowed by `damping`.
inline AdamWOptions optimizer_options(const std::vector<Student>& students, double damping,
                                      bool lean) {
  AdamWOptions options{.beta2 = 0.99, .eps = 1e-10, .weight_decay = 0.1, .lean = lean};
  for (std::size_t i = 0; i < students.size(); ++i) {
    const Sizes& sizes = students[i].sizes;
    const double output = 2 * narrowness(sizes.d);
    const double generated = std::min(1.0, 512 / static_cast<double>(sizes.r * sizes.c));
    for (const auto& [layer, scale] :
         {std::pair{".g_u.", damping * output * 0.2 * std::min(1.0, narrowness(sizes.c))},
          {".g_v.", damping * output * generated},
          {".b_proj.weight", output}}) {
      const std::string prefix = concat(i, layer);
      const auto matches = [prefix](std::string_view name, const Shape&) {
        return name.starts_with(prefix);
      };
      options.groups.push_back({.matches = matches, .lr_scale = scale});
    }
  }
  options.groups.push_back({is_vector, 0, 2 * narrowness(students.front().sizes.d)});
  return options;
}

}  // namespace hyperexpert::detail
