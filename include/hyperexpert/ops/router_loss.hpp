#pragma once

// What keeps a router in order: its three losses, and DeepSeek-V3's balancing bias.

#include "hyperexpert/ops/ids.hpp"
#include "hyperexpert/ops/row_loss.hpp"
#include "hyperexpert/ops/softmax.hpp"

namespace hyperexpert::detail {

/// A token's part of the three losses, and its gradient. With l the logits, fₑ expert e's share of
/// all assignments, and pₑ = sₑ / Σ s the normalised scores:
///
///   logit_loss · mean(l²)  +  balance_loss · E · Σ fₑ pₑ  +  z_loss · (log Σ exp l)²
template <class A>
struct RouterLossRows {
  A logit_loss;
  A balance_loss;
  A z_loss;
  bool sigmoid_scores;
  SortByKey sorted;
  const A* all_logits;
  const A* all_scores;
  A* values;  // [tokens]
  A* slope;   // [tokens, experts]

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const Index experts = sorted.key_count;
    const A* logits = all_logits + token * experts;
    A* gradient = slope + token * experts;
    const A per_square = logit_loss / static_cast<A>(experts);
    A value = per_square * team.sum(experts, [&](Index e) { return logits[e] * logits[e]; });
    team.for_each(experts, [&](Index e) { gradient[e] = 2 * per_square * logits[e]; });

    if (balance_loss != 0) {
      const A* scores = all_scores + token * experts;
      const A per_assignment = balance_loss * static_cast<A>(experts) / static_cast<A>(sorted.size);
      const auto cost = [&](Index e) {
        return per_assignment * static_cast<A>(sorted.starts[e + 1] - sorted.starts[e]);
      };
      const A total = team.sum(experts, [&](Index e) { return scores[e]; });
      const A mean = team.sum(experts, [&](Index e) { return cost(e) * scores[e]; }) / total;
      value += mean;
      team.for_each(experts, [&](Index e) {
        gradient[e] += (cost(e) - mean) * scores[e] / total * (sigmoid_scores ? 1 - scores[e] : 1);
      });
    }
    if (z_loss != 0) {
      const auto softmax = Softmax<A>::of(team, logits, experts);
      const A z = softmax.log_sum_exp();
      value += z_loss * z * z;
      team.for_each(experts, [&](Index e) {
        gradient[e] += 2 * z_loss * z * softmax.probability(logits[e]);
      });
    }
    team.once([&] { values[token] = value; });
  }
};

template <class B, class A, class Options>
Variable<B, A> router_loss(Recorder<B>& tape, const Variable<B, A>& logits, const A* scores,
                           const SortByKey& sorted, const Options& options) {
  const Index tokens = logits.shape().rows();
  const RouterLossRows<A> each{static_cast<A>(options.logit_loss),
                               static_cast<A>(options.balance_loss),
                               static_cast<A>(options.z_loss),
                               options.sigmoid_scores,
                               sorted,
                               logits.data(),
                               scores,
                               workspace<A>(tape, tokens),
                               workspace<A>(tape, logits.size())};
  for_each_row<B>(tokens, sorted.key_count, each);
  return mean_of_rows(tape, "router_loss", logits, each.values, each.slope);
}

/// bias += rate · sign(mean load − load)
template <class A>
struct BalanceBias {
  A* bias;
  SortByKey sorted;
  A rate;

  HX_KERNEL void operator()(Index e) const {
    const Index excess = (sorted.starts[e + 1] - sorted.starts[e]) * sorted.key_count - sorted.size;
    bias[e] += excess < 0 ? rate : excess > 0 ? -rate : 0;
  }
};

}  // namespace hyperexpert::detail
