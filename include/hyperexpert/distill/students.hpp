#pragma once

// Which models a layer trains, their sizes, and their rates, which were tuned at d = 128 and 768.

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "hyperexpert/distill/options.hpp"

namespace hyperexpert::detail {

using Sizes = GemmaHyperExpertOptions;

struct Candidate {
  std::string name;
  Sizes sizes;
  bool dense = false;  // the baseline of the expert before it

  Index parameters() const { return expert_params(sizes.d, sizes.c, sizes.r, sizes.b); }
};

inline constexpr Index default_rank = 4;

inline std::vector<Index> or_default(const std::vector<Index>& given, Index otherwise) {
  return given.empty() ? std::vector{otherwise} : given;
}

/// The widest base that keeps these sizes within `parameters`, and at least 1.
inline Sizes with_widest_base(Sizes sizes, Index parameters) {
  const Index rest = parameters - expert_params(sizes.d, sizes.c, sizes.r, 0);
  sizes.b = std::max<Index>(rest / (2 * sizes.d + 1), 1);
  return sizes;
}

/// What an expert's file holds beside its parameters. A budget covers that too.
inline Index untrained_values(Index d, const DistillOptions& options) {
  return (options.normalize ? d : 0) + (options.chunk > 1 ? 1 : 0);
}

/// The largest expert of at most `parameters` that has the sizes given, or else the smallest. The
/// encoder and the generators get a tenth: at equal size, a wide base was measured to do better.
inline Sizes sizes_within(Index d, Index parameters, const DistillOptions& options) {
  const Index r = or_default(options.r, default_rank).front();
  parameters -= untrained_values(d, options);
  const Index per_code = d + 1 + 2 * r * d;
  const auto rounded = [&](Index size) {
    return size < options.multiple ? std::max<Index>(size, 1) : size - size % options.multiple;
  };
  if (!options.b.empty()) {
    const Index b = options.b.front();
    const Index c = (parameters - expert_params(d, 0, r, b)) / per_code;
    return {d, rounded(c), r, b, options.normalize, options.chunk};
  }
  const Index c = or_default(options.c, rounded(parameters / 10 / per_code)).front();
  Sizes sizes = with_widest_base({d, c, r, 1, options.normalize, options.chunk}, parameters);
  sizes.b = rounded(sizes.b);
  return sizes;
}

/// Every combination of the sizes given, once.
inline std::vector<Sizes> size_grid(Index d, const DistillOptions& options) {
  std::vector<Sizes> grid;
  for (const Index c : or_default(options.c, options.base_only ? 1 : std::max<Index>(d / 8, 8))) {
    for (const Index r : or_default(options.r, options.base_only ? 1 : default_rank)) {
      for (const Index b : or_default(options.b, std::max<Index>(d, 32))) {
        const Sizes sizes{d, c, r, b, options.normalize, options.chunk};
        if (std::find(grid.begin(), grid.end(), sizes) == grid.end()) grid.push_back(sizes);
      }
    }
  }
  return grid;
}

inline std::string suffix_of(const Sizes& sizes) {
  return concat("_c", sizes.c, "_r", sizes.r, "_b", sizes.b);
}

/// The models that are saved beside the expert.
inline std::vector<std::string> side_models(Index d, const DistillOptions& options) {
  std::vector<std::string> models;
  if (options.baseline) models = {"dense", "linear"};
  const std::vector<Sizes> grid = size_grid(d, options);
  for (const Sizes& sizes : grid.size() > 1 ? grid : std::vector<Sizes>{}) {
    models.push_back("expert" + suffix_of(sizes));
    if (options.baseline) models.push_back("dense" + suffix_of(sizes));
  }
  return models;
}

/// An expert of each size and, for a baseline, right after it a dense MLP that is no larger.
inline std::vector<Candidate> candidates_of(const std::vector<Sizes>& grid, bool baseline) {
  std::vector<Candidate> students;
  for (const Sizes& sizes : grid) {
    const std::string suffix = grid.size() > 1 ? suffix_of(sizes) : "";
    students.push_back({"expert" + suffix, sizes});
    if (!baseline) continue;
    const Sizes dense =
        with_widest_base({sizes.d, 1, 1, 1, sizes.normalize}, students.back().parameters());
    students.push_back({"dense" + suffix, dense, true});
  }
  return students;
}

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
