#pragma once

// Which models a layer trains, and their sizes.

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "hyperexpert/distill/options.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"

namespace hyperexpert::detail {

using Sizes = GemmaHyperExpertOptions;

/// An expert, or one of the two dense MLPs that it is compared with.
enum class Role : std::uint8_t { expert, plain_mlp, gated_mlp };

struct Candidate {
  std::string name;
  Sizes sizes;
  Role role = Role::expert;
  std::size_t expert = 0;        // for an MLP, the place of the expert whose size it has
  bool at_expert_rates = false;  // a plain MLP otherwise has rates of its own

  Index parameters() const { return expert_params(sizes.d, sizes.c, sizes.r, sizes.b); }
};

inline constexpr Index default_rank = 4;

inline std::vector<Index> or_default(const std::vector<Index>& given, Index otherwise) {
  return given.empty() ? std::vector{otherwise} : given;
}

/// The widest base that keeps these sizes within `parameters`, and at least `least`.
inline Sizes with_widest_base(Sizes sizes, Index parameters, Index least = 1) {
  const Index rest = parameters - expert_params(sizes.d, sizes.c, sizes.r, 0);
  sizes.b = std::max<Index>(rest / (2 * sizes.d + 1), least);
  return sizes;
}

/// What an expert's file holds beside its parameters. A budget covers that too.
inline Index untrained_values(Index d, const DistillOptions& options) {
  return (options.normalize ? d : 0) + (options.chunk > 1 || options.top_k > 0 ? 1 : 0);
}

inline Sizes sizes_of(Index d, Index c, Index r, Index b, const DistillOptions& options) {
  return {d, c, r, b, options.normalize, options.chunk, {}, options.form, options.top_k};
}

/// What the encoder and the generators get of a budget. The reference form's do worse than a wider
/// base, and the gated form's do better. With `top_k`, a wider base takes over what all tokens
/// need.
inline Index generator_budget(Index parameters, const DistillOptions& options) {
  if (options.form == GeneratorForm::reference) return parameters / 10;
  return parameters - parameters / (options.top_k > 0 ? 4 : 10);
}

/// The largest expert of at most `parameters` that has the sizes given, or else the smallest.
inline Sizes sizes_within(Index d, Index parameters, const DistillOptions& options) {
  parameters -= untrained_values(d, options);
  const auto rounded = [&](Index size) {
    return size < options.multiple ? std::max<Index>(size, 1) : size - size % options.multiple;
  };
  const Index for_codes =
      options.b.empty()
          ? std::min(generator_budget(parameters, options), parameters - expert_params(d, 0, 0, 1))
          : parameters - expert_params(d, 0, 0, options.b.front());
  const auto codes = [&](Index rank) { return for_codes / (d + 1 + 2 * rank * d); };
  // More rank pays in the gated form, as long as it leaves enough codes to tell tokens apart.
  const bool doubled = options.form == GeneratorForm::gated && options.c.empty() &&
                       codes(2 * default_rank) >= std::max<Index>(100, 8 * options.top_k);
  const Index r = or_default(options.r, doubled ? 2 * default_rank : default_rank).front();
  const Index c = or_default(options.c, std::max(rounded(codes(r)), options.top_k)).front();
  Sizes sizes = with_widest_base(sizes_of(d, c, r, 1, options), parameters);
  sizes.b = or_default(options.b, rounded(sizes.b)).front();
  return sizes;
}

/// Every combination of the sizes given, once.
inline std::vector<Sizes> size_grid(Index d, const DistillOptions& options) {
  std::vector<Sizes> grid;
  for (const Index c : or_default(options.c, options.base_only ? 1 : std::max<Index>(d / 8, 8))) {
    for (const Index r : or_default(options.r, options.base_only ? 1 : default_rank)) {
      for (const Index b : or_default(options.b, std::max<Index>(d, 32))) {
        const Sizes sizes = sizes_of(d, c, r, b, options);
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

/// An expert of each size and, for a baseline, two dense MLPs that are no larger. The gated MLP is
/// the gated form with r = 1. A checkpoint knows its models by their places, so those come last.
inline std::vector<Candidate> candidates_of(const std::vector<Sizes>& grid, bool baseline) {
  std::vector<Candidate> students;
  std::vector<Candidate> gated_mlps;
  for (const Sizes& sizes : grid) {
    const std::string suffix = grid.size() > 1 ? suffix_of(sizes) : "";
    const std::size_t place = students.size();
    students.push_back({"expert" + suffix, sizes});
    if (!baseline) continue;
    const Index parameters = students.back().parameters();
    Sizes mlp{sizes.d, 1, 1, 1, sizes.normalize};
    students.push_back(
        {"dense" + suffix, with_widest_base(mlp, parameters), Role::plain_mlp, place});
    mlp.form = GeneratorForm::gated;
    mlp.c = (parameters - mlp.d) / (3 * mlp.d + 1);
    gated_mlps.push_back(
        {"gated_dense" + suffix, with_widest_base(mlp, parameters, 0), Role::gated_mlp, place});
  }
  students.insert(students.end(), gated_mlps.begin(), gated_mlps.end());
  return students;
}

}  // namespace hyperexpert::detail
