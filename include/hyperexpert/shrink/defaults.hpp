#pragma once

#include <algorithm>

#include "hyperexpert/walk/text.hpp"

namespace hyperexpert {

/// What `hx::shrink` and the Python package both go by.
struct ShrinkDefaults {
  static constexpr Index survey_tokens = 16384;  // for the sensitivities and the budget
  static constexpr Index held_out_every = WalkText::held_out_every;
  /// From so many tokens on, time is better spent on more of them than on a second pass.
  static constexpr Index enough_for_one_pass = 60'000;

  /// Two, but down to one where a dense block has much text. A routed expert sees only a part of
  /// it.
  static double passes(Index tokens, bool is_routed) {
    const double affordable = enough_for_one_pass / static_cast<double>(std::max<Index>(tokens, 1));
    return is_routed ? 2 : std::clamp(affordable, 1.0, 2.0);
  }
};

}  // namespace hyperexpert
