#pragma once

// A router's choice: each token's k best experts, and their weights.

#include <cstdint>

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/ops/softmax.hpp"

namespace hyperexpert {
namespace detail {

template <class T, class A = Wide<T>>
struct TopK {
  Index experts;
  Index k;
  bool sigmoid_scores;
  bool renormalize;
  const T* logits;        // [tokens, experts]
  A* scores;              // [tokens, experts]
  std::int32_t* indices;  // [tokens, k], best first
  A* weights;             // [tokens, k]
  A weight_eps;

  /// What a token's chosen scores are divided by.
  HX_KERNEL A divisor(Index token) const {
    if (!renormalize) return 1;
    A sum = 0;
    for (Index slot = 0; slot < k; ++slot)
      sum += scores[token * experts + indices[token * k + slot]];
    return sum + weight_eps;
  }
};

template <class T, class A = Wide<T>>
struct ChooseExperts {
  TopK<T> top;
  const A* bias;      // [experts], optional: it sways the choice, but not the weights
  Index bias_stride;  // above 0, each token has its own

  /// The best expert that comes after `previous` in the order of falling merit, and of rising index
  /// among equals. A NaN counts as −∞, so there always is one.
  HX_KERNEL Index next_best(Index token, Index previous) const {
    const A* scores = top.scores + token * top.experts;
    const auto merit = [&](Index e) {
      const A value = bias != nullptr ? scores[e] + bias[token * bias_stride + e] : scores[e];
      return value > -infinity<A> ? value : -infinity<A>;
    };
    const auto before = [&](Index a, Index b) {
      return merit(a) > merit(b) || (merit(a) == merit(b) && a < b);
    };
    Index best = -1;
    for (Index e = 0; e < top.experts; ++e) {
      if ((previous < 0 || before(previous, e)) && (best < 0 || before(e, best))) best = e;
    }
    return best;
  }

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const T* logits = top.logits + token * top.experts;
    A* scores = top.scores + token * top.experts;
    if (top.sigmoid_scores) {
      team.for_each(top.experts, [&](Index e) { scores[e] = sigmoid(widen(logits[e])); });
    } else {
      const auto softmax = Softmax<A>::of(team, logits, top.experts);
      team.for_each(top.experts,
                    [&](Index e) { scores[e] = softmax.probability(widen(logits[e])); });
    }
    team.once([&] {
      std::int32_t* chosen = top.indices + token * top.k;
      for (Index slot = 0; slot < top.k; ++slot) {
        chosen[slot] =
            static_cast<std::int32_t>(next_best(token, slot > 0 ? chosen[slot - 1] : -1));
      }
      const A divisor = top.divisor(token);
      for (Index slot = 0; slot < top.k; ++slot) {
        top.weights[token * top.k + slot] = scores[chosen[slot]] / divisor;
      }
    });
  }
};

/// With w = s / D over the chosen scores: ds = (dw − Σ dw w) / D, or dw if D is the constant 1.
/// Then d logit is s (1 − s) ds for a sigmoid, and s (ds − Σ s ds) for a softmax.
template <class T, class A = Wide<T>>
struct ChooseExpertsBackward {
  TopK<T> top;
  const A* d_weights;
  Sink<T> d_logits;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const A* dw = d_weights + token * top.k;
    const A* scores = top.scores + token * top.experts;
    const std::int32_t* chosen = top.indices + token * top.k;
    const A divisor = top.divisor(token);
    A through_sum = 0;
    for (Index slot = 0; top.renormalize && slot < top.k; ++slot)
      through_sum += dw[slot] * top.weights[token * top.k + slot];
    A mean = 0;
    for (Index slot = 0; slot < top.k; ++slot)
      mean += scores[chosen[slot]] * (dw[slot] - through_sum) / divisor;

    team.for_each(top.experts, [&](Index e) {
      A ds = 0;
      for (Index slot = 0; slot < top.k; ++slot)
        ds = chosen[slot] == e ? (dw[slot] - through_sum) / divisor : ds;
      d_logits.put(token * top.experts + e,
                   scores[e] * (top.sigmoid_scores ? (1 - scores[e]) * ds : ds - mean));
    });
  }
};

template <class B, class A>
struct Choice {
  Variable<B, A> weights;             // [..., k]
  Variable<B, std::int32_t> indices;  // [..., k]
  const A* scores;                    // [tokens, experts]
};

template <class B, class T, class A = Wide<T>>
Choice<B, A> top_k(Recorder<B>& tape, const Variable<B, T>& logits, Index k, bool sigmoid_scores,
                   bool renormalize, const Wide<T>* bias, Index bias_stride = 0,
                   double weight_eps = 1e-6) {
  const Index tokens = logits.shape().rows();
  const Index experts = logits.shape().width();
  const auto weights = output<A>(tape, logits.shape().with(-1, k), logits);
  const auto indices = output<std::int32_t>(tape, weights.shape());
  const TopK<T> top{experts,
                    k,
                    sigmoid_scores,
                    renormalize,
                    logits.data(),
                    workspace<A>(tape, logits.size()),
                    indices.mutable_data(),
                    weights.mutable_data(),
                    static_cast<A>(weight_eps)};
  const Index work = 8 * k * experts;  // the search is scalar
  for_each_row<B>(tokens, work, ChooseExperts<T>{top, bias, bias_stride});
  tape.record("top_k", weights, [=](const A* d_weights) {
    for_each_row<B>(tokens, work, ChooseExpertsBackward<T>{top, d_weights, logits.grad_sink()});
  });
  return {weights, indices, top.scores};
}

}  // namespace detail

struct TopKOptions {
  Index k = 2;
  bool renormalize = true;      // divide the chosen scores by their sum + 1e-6
  bool sigmoid_scores = false;  // in place of a softmax
};

/// Scores each row of logits[..., choices], and gives the `weights` and `indices` [..., k] of the k
/// best, best first. The lowest index wins a tie.
template <class B, Operand X>
auto top_k(Recorder<B>& tape, const X& logits, const TopKOptions& options) {
  const auto [k, renormalize, sigmoid_scores] = options;
  require(logits.shape().rank() > 0 && k >= 1 && k <= logits.shape().width(), "top_k: k is ", k,
          ", but must be from 1 to the last dimension of the logits' shape ", logits.shape());
  return detail::top_k(tape, tape.use(logits), k, sigmoid_scores, renormalize, nullptr);
}

}  // namespace hyperexpert
