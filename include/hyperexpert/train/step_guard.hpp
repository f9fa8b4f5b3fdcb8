#pragma once

#include <cmath>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert {

/// Keeps gradients that are not finite away from the weights.
class StepGuard {
 public:
  static constexpr Index patience = 20;

  /// Whether to take this step. Throws at the `patience`-th in a row that is not to be taken.
  bool accept(Index step, double gradient_norm) {
    skipped_ = std::isfinite(gradient_norm) ? 0 : skipped_ + 1;
    require(skipped_ < patience, "the gradient was not finite ", patience,
            " times in a row, up to step ", step,
            "; the last good checkpoint, if any, is kept. Try a lower learning rate");
    return healthy();
  }

  /// False after a skipped step: the weights may be its cause, so a checkpoint should wait.
  bool healthy() const { return skipped_ == 0; }

 private:
  Index skipped_ = 0;
};

}  // namespace hyperexpert
