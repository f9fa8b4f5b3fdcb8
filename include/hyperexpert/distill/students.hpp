#pragma once

// Which models a layer trains, and their sizes.

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/distill/options.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"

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
  if (!options.b.empty()) {
    const Index b = options.b.front();
    const Index c = (parameters - expert_params(d, 0, r, b)) / per_code;
    return {d, std::max<Index>(c, 1), r, b, options.normalize, options.chunk};
  }
  const Index c = or_default(options.c, std::max<Index>(parameters / 10 / per_code, 1)).front();
  return with_widest_base({d, c, r, 1, options.normalize, options.chunk}, parameters);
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

/// An expert of each size and, for a baseline, right after it a dense MLP that is no larger.
inline std::vector<Candidate> candidates_of(const std::vector<Sizes>& grid, bool baseline) {
  std::vector<Candidate> students;
  for (const Sizes& sizes : grid) {
    const std::string suffix =
        grid.size() > 1 ? concat("_c", sizes.c, "_r", sizes.r, "_b", sizes.b) : "";
    students.push_back({"expert" + suffix, sizes});
    if (!baseline) continue;
    const Sizes dense =
        with_widest_base({sizes.d, 1, 1, 1, sizes.normalize}, students.back().parameters());
    students.push_back({"dense" + suffix, dense, true});
  }
  return students;
}

inline double total_parameters(const std::vector<Candidate>& students) {
  double total = 0;
  for (const Candidate& student : students) total += approximate_params(student.sizes);
  return total;
}

}  // namespace hyperexpert::detail
