#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "hyperexpert/train/fit.hpp"

namespace hyperexpert {

struct DistillOptions {
  /// No value: the size follows d. Several: every combination trains, in one pass over the cache.
  std::vector<Index> c{};
  std::vector<Index> r{};
  std::vector<Index> b{};
  Index steps = 1500;  // for each layer
  Index batch = 512;   // over all ranks
  /// The peak rate of enc and b_fc, which the others' follow. By default 0.005 · √(128 / d).
  std::optional<double> lr{};
  std::uint64_t seed = 0;
  bool normalize = false;  // GemmaHyperExpertOptions::normalize
  bool baseline = false;   // also train a dense MLP of each size, and save the linear map
  bool lean = false;       // AdamWOptions::lean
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
};

using DistillCallbacks = TrainCallbacks;  // the loss is about 1 for the identity

namespace detail {

inline void check_options(const DistillOptions& options, DType dtype) {
  for (const Index c : options.c) require_positive("distill", "`c`", c);
  for (const Index r : options.r) require_positive("distill", "`r`", r);
  for (const Index b : options.b) require_positive("distill", "`b`", b);
  require_positive("distill", "`multiple`", options.multiple);
  check_training(
      "distill", options.steps, options.lr.value_or(1),
      {.batch = options.batch, .buffer_mib = options.buffer_mib, .chunk = options.chunk});
  require(!options.base_only ||
              (options.c.empty() && options.r.empty() && options.chunk == 1 && !options.budget),
          "distill: `base_only` trains no generator, so it takes no `c`, `r`, `chunk` or `budget`");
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
  // Runs that were stored without this key have 1.
  if (options.multiple > 1) settings["--multiple"] = std::to_string(options.multiple);
  return settings;
}

}  // namespace detail
}  // namespace hyperexpert
