#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert {

/// Rises linearly to `lr` over the first `warmup_steps`, and stays there. Steps count from 0.
struct WarmupSchedule {
  double lr = 0;
  Index warmup_steps = 0;

  double operator()(Index step) const {
    if (step >= warmup_steps) return lr;
    return lr * static_cast<double>(step + 1) / static_cast<double>(warmup_steps);
  }
};

/// The same warm-up, then half a cosine down to `final_lr`, which it reaches at step `steps`.
struct CosineSchedule {
  double lr = 0;
  Index warmup_steps = 0;
  Index steps = 0;
  double final_lr = 0;

  double operator()(Index step) const {
    require(0 <= warmup_steps && warmup_steps < steps, "CosineSchedule: warmup_steps is ",
            warmup_steps, ", but must be from 0 to less than steps, which is ", steps);
    if (step < warmup_steps) return WarmupSchedule{lr, warmup_steps}(step);
    const double progress = static_cast<double>(std::min(step, steps) - warmup_steps) /
                            static_cast<double>(steps - warmup_steps);
    return std::lerp(final_lr, lr, (1 + std::cos(std::numbers::pi * progress)) / 2);
  }
};

}  // namespace hyperexpert
