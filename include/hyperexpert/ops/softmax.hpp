#pragma once

#include <cmath>

#include "hyperexpert/core/math.hpp"

namespace hyperexpert::detail {

/// A row's softmax, as two numbers. They stay apart because their sum, log Σ exp, would round away
/// the small one when the logits are large.
template <class A>
struct Softmax {
  A highest;
  A log_total;

  template <class Team, class T>
  HX_KERNEL static Softmax of(Team team, const T* logits, Index size) {
    const A top = team.max(size, [&](Index i) { return widen(logits[i]); });
    const A total = team.sum(size, [&](Index i) { return exponential(widen(logits[i]) - top); });
    return {top, static_cast<A>(::log(static_cast<double>(total)))};
  }

  HX_KERNEL A log_sum_exp() const { return highest + log_total; }
  HX_KERNEL A log_probability(A logit) const { return (logit - highest) - log_total; }
  HX_KERNEL A probability(A logit) const { return exponential(log_probability(logit)); }
};

}  // namespace hyperexpert::detail
