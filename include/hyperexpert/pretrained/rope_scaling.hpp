#pragma once

// RoPE's frequencies from a config's parameters.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>
#include <string>

#include "hyperexpert/io/json_fields.hpp"
#include "hyperexpert/ops/rope.hpp"

namespace hyperexpert::detail {

/// Divides pair i's frequency by `factor`, to the extent share(i, its turns over the first
/// context).
template <class Share>
void slow_down(RopeOptions& rope, const JsonFields& given, const Share& share) {
  const double factor = given.positive("factor");
  const double context = given.positive("original_max_position_embeddings");
  for (double i = 0; double& frequency : rope.frequencies) {
    const double slowed =
        std::clamp(share(i++, context * frequency / (2 * std::numbers::pi)), 0.0, 1.0);
    frequency *= 1 - slowed + slowed / factor;
  }
}

/// Llama 3.1's: slow pairs are slowed, fast ones stay, and a ramp in the turns joins them.
inline void scale_as_llama3(RopeOptions& rope, const JsonFields& given) {
  const double low = given.positive("low_freq_factor");
  const double high = given.positive("high_freq_factor");
  slow_down(rope, given, [&](double /*i*/, double turns) { return (high - turns) / (high - low); });
}

/// YaRN (Peng and others, arXiv 2309.00071): the ramp is in the pair's number, and scores grow.
inline void scale_as_yarn(RopeOptions& rope, const JsonFields& given) {
  const auto dim = static_cast<double>(rope.head_dim);
  const double context = given.positive("original_max_position_embeddings");
  const auto pair_with = [&](double turns) {
    return dim / 2 * std::log(context / (2 * std::numbers::pi * turns)) / std::log(rope.theta);
  };
  const double fast = pair_with(given.positive("beta_fast", 32));
  const double slow = pair_with(given.positive("beta_slow", 1));
  const bool whole = given.flag("truncate", true);
  const double first = std::max(whole ? std::floor(fast) : fast, 0.0);
  const double last = std::min(whole ? std::ceil(slow) : slow, dim - 1);
  slow_down(rope, given, [&](double i, double /*turns*/) {
    return (i - first) / (last == first ? 1e-3 : last - first);
  });

  const double growth = 0.1 * std::log(std::max(given.positive("factor"), 1.0));
  const double own = given.real("mscale", 0);
  const double all = given.real("mscale_all_dim", 0);
  rope.amplitude =
      given.positive("attention_factor",
                     own != 0 && all != 0 ? (1 + own * growth) / (1 + all * growth) : 1 + growth);
}

/// `given` is in the form of transformers 5, with all that it takes from the rest of the config.
HX_COLD RopeOptions read_rope(const JsonFields& given, Index head_dim) {
  const char* type_key = given.has("rope_type") ? "rope_type" : "type";
  const std::string type = given.text(type_key, "default");
  if (!std::set<std::string>{"default", "linear", "llama3", "yarn", "proportional"}.contains(type))
    given.refuse(type_key, "only default, linear, llama3, yarn and proportional are implemented");
  const std::set<std::string> known{"rope_type",       "type",
                                    "rope_theta",      "partial_rotary_factor",
                                    "factor",          "original_max_position_embeddings",
                                    "low_freq_factor", "high_freq_factor",
                                    "beta_fast",       "beta_slow",
                                    "truncate",        "attention_factor",
                                    "mscale",          "mscale_all_dim",
                                    "finetuned"};
  for (const std::string& key : given.keys()) {
    if (given.has(key) && !known.contains(key))
      given.refuse(key, "no such parameter is implemented");
  }
  const double turning = given.real("partial_rotary_factor", 1);
  if (turning != 1 && type != "proportional")
    given.refuse("partial_rotary_factor", "that is implemented only for the proportional type");

  RopeOptions rope{.head_dim = head_dim, .theta = given.positive("rope_theta")};
  const double factor = type == "linear"         ? given.positive("factor")
                        : type == "proportional" ? given.positive("factor", 1)
                                                 : 1;
  for (Index i = 0; 2 * i < head_dim; ++i) {
    // Models were trained with these roundings to float, which late positions magnify.
    const float depth = static_cast<float>(2 * i) / static_cast<float>(head_dim);
    const float frequency = 1 / static_cast<float>(std::pow(rope.theta, double{depth}));
    const bool turns = static_cast<double>(2 * i + 2) <= turning * static_cast<double>(head_dim);
    rope.frequencies.push_back(turns ? frequency / factor : 0);
  }
  if (type == "llama3") scale_as_llama3(rope, given);
  if (type == "yarn") scale_as_yarn(rope, given);
  return rope;
}

}  // namespace hyperexpert::detail
