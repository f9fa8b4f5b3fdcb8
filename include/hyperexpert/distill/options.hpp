#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "hyperexpert/nn/generator.hpp"
#include "hyperexpert/train/fit.hpp"

namespace hyperexpert {

struct DistillOptions {
  /// No value: the size follows d. Several: every combination trains, in one pass over the cache.
  std::vector<Index> c{};
  std::vector<Index> r{};
  std::vector<Index> b{};
  Index steps = 1500;  // for each layer
  Index batch = 512;   // over all ranks
  /// The peak rate of enc and b_fc, which the others' follow. By default 0.005 · √(128 / d),
  /// and twice that in the gated form.
  std::optional<double> lr{};
  std::uint64_t seed = 0;
  bool normalize = false;  // GemmaHyperExpertOptions::normalize
  /// Also train a plain and a gated MLP of each size, and save the better one and the linear map.
  bool baseline = false;
  bool lean = false;  // AdamWOptions::lean
  /// The most parameters over all layers. Trial runs share them out.
  std::optional<Index> budget{};
  std::vector<Index> layers{};  // none: all
  Index buffer_mib = 128;       // the mixing buffer
  NpyOptions npy{};
  RunOptions run{};
  /// GemmaHyperExpertOptions::chunk. Above 1 it needs the shards' `offsets`, and `batch` is rounded
  /// down to whole chunks.
  Index chunk = 1;
  bool base_only = false;  // train no generator: c = r = 1, and g_v stays zero
  /// Sizes that `budget` chooses are rounded down to a multiple of it, if they reach it. cuBLAS's
  /// fastest kernels need 8.
  Index multiple = 1;
  GeneratorForm form = GeneratorForm::reference;
  Index top_k = 0;  // GemmaHyperExpertOptions::top_k
};

using DistillCallbacks = TrainCallbacks;  // the loss is about 1 for the identity

namespace detail {

inline void require_enough_codes(Index c, Index top_k) {
  require(top_k <= c, "distill: `top_k` must be from 1 to c = ", c, ", but is ", top_k);
}

inline void check_options(const DistillOptions& options, DType dtype) {
  for (const Index c : options.c) require_positive("distill", "`c`", c);
  for (const Index r : options.r) require_positive("distill", "`r`", r);
  for (const Index b : options.b) require(b >= 0, "distill: `b` must be at least 0, but is ", b);
  require_positive("distill", "`multiple`", options.multiple);
  check_training(
      "distill", options.steps, options.lr.value_or(1),
      {.batch = options.batch, .buffer_mib = options.buffer_mib, .chunk = options.chunk});
  require(!options.base_only ||
              (options.c.empty() && options.r.empty() && options.chunk == 1 && !options.budget),
          "distill: `base_only` trains no generator, so it takes no `c`, `r`, `chunk` or `budget`");
  const bool gated = options.form == GeneratorForm::gated;
  require(!options.base_only || (!gated && std::count(options.b.begin(), options.b.end(), 0) == 0),
          "distill: `base_only` trains no generator, so it takes no `form`, and no `b` of 0");
  require(gated || options.top_k == 0,
          "distill: `top_k` needs the gated `form`: the reference form "
          "sums over its codes, and was measured to do worse without some");
  require(options.top_k >= 0, "distill: `top_k` must be from 1 to c, but is ", options.top_k);
  for (const Index c : options.c) require_enough_codes(c, options.top_k);
  require(!gated || options.chunk == 1,
          "distill: the gated `form` takes no `chunk`: it never forms "
          "a U and a V that tokens could share; use `top_k` to read fewer weights");
  require(!options.lean || dtype == DType::bf16, "distill: `lean` needs T = bfloat16");
  require(!options.budget || (options.c.size() + options.b.size() <= 1 && options.r.size() <= 1),
          "distill: `budget` chooses the sizes, so it takes at most one `r`, and one `c` or `b`");
}

/// All options that the weights depend on, under the keys that files keep them by.
inline Metadata settings_of(const DistillOptions& options, DType dtype) {
  const auto flag = [](bool on) { return on ? "on" : "off"; };
  Metadata settings{{"--c", spell(options.c)},
                    {"--r", spell(options.r)},
                    {"--b", spell(options.b)},
                    {"--steps", std::to_string(options.steps)},
                    {"--batch", std::to_string(options.batch)},
                    {"--lr", options.lr ? Record(*options.lr).dump() : "default"},
                    {"--seed", std::to_string(options.seed)},
                    {"--dtype", dtype == DType::bf16   ? "bf16"
                                : dtype == DType::fp32 ? "fp32"
                                                       : "fp64"},
                    {"--normalize", flag(options.normalize)},
                    {"--baseline", flag(options.baseline)},
                    {"--chunk", std::to_string(options.chunk)},
                    {"--base-only", flag(options.base_only)},
                    {"--lean", flag(options.lean)},
                    {"--budget", options.budget ? std::to_string(*options.budget) : "none"},
                    {"--buffer-mib", std::to_string(options.buffer_mib)}};
  // Runs that were stored without these keys have the defaults.
  if (options.multiple > 1) settings["--multiple"] = std::to_string(options.multiple);
  if (options.form == GeneratorForm::gated) settings["--form"] = to_string(options.form);
  if (options.top_k > 0) settings["--top-k"] = std::to_string(options.top_k);
  return settings;
}

}  // namespace detail
}  // namespace hyperexpert
