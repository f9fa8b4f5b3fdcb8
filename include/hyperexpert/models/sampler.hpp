#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "hyperexpert/core/random.hpp"
#include "hyperexpert/models/token_callback.hpp"

namespace hyperexpert {

struct GenerateOptions {
  Index max_new_tokens = 0;
  double temperature = 1;    // 0 takes the largest logit
  Index top_k = 40;          // 0 is no limit and 1 is greedy; otherwise ties with the k-th stay
  double top_p = 1;          // of those, keep the likeliest until their probability reaches this
  TokenCallback on_token{};  // called with each new token; it may return false to stop
  bool stop_at_end = true;   // after one of the model's end tokens, if it has any
};

/// Draws tokens from logits on the host. After the first draw it allocates nothing.
class Sampler {
 public:
  explicit Sampler(const GenerateOptions& options)
      : temperature_(options.temperature), top_k_(options.top_k), top_p_(options.top_p) {
    detail::require_rate("generate", "temperature", temperature_);
    require(top_k_ >= 0, "generate: top_k must not be negative, but is ", top_k_);
    require(top_p_ > 0 && top_p_ <= 1, "generate: top_p must be in (0, 1], but is ", top_p_);
  }

  template <class T>
  std::int32_t operator()(const std::vector<T>& logits, Rng& rng) {
    return (*this)(std::span(logits), rng);
  }

  template <class T>
  std::int32_t operator()(std::span<const T> logits, Rng& rng) {
    weights_.assign(logits.begin(), logits.end());
    return draw(rng);
  }

 private:
  std::int32_t draw(Rng& rng) {
    require(!weights_.empty(), "generate: there are no logits");
    const auto best = std::max_element(weights_.begin(), weights_.end());
    const double highest = *best;
    const auto is_nan = [](double logit) { return std::isnan(logit); };
    require(std::isfinite(highest) && std::none_of(weights_.begin(), weights_.end(), is_nan),
            "generate: the logits are not finite; the model's weights have probably diverged");
    auto token = static_cast<std::int32_t>(best - weights_.begin());
    if (temperature_ == 0 || top_k_ == 1) return token;

    const double lowest = lowest_of_top_k();
    for (double& entry : weights_)
      entry = entry < lowest ? 0 : std::exp((entry - highest) / temperature_);
    if (top_p_ < 1) keep_nucleus();

    double left = rng.uniform() * total();
    for (std::size_t i = 0; i < weights_.size() && left >= 0; ++i) {
      if (weights_[i] > 0) token = static_cast<std::int32_t>(i);
      left -= weights_[i];
    }
    return token;
  }

  double total() const { return std::accumulate(weights_.begin(), weights_.end(), 0.0); }

  double lowest_of_top_k() {
    if (top_k_ == 0 || top_k_ >= std::ssize(weights_)) return -HUGE_VAL;
    sorted_.resize(static_cast<std::size_t>(top_k_));
    std::partial_sort_copy(weights_.begin(), weights_.end(), sorted_.begin(), sorted_.end(),
                           std::greater<>());
    return sorted_.back();
  }

  void keep_nucleus() {
    sorted_ = weights_;
    std::sort(sorted_.begin(), sorted_.end(), std::greater<>());
    double missing = top_p_ * total();
    std::size_t last = 0;
    while ((missing -= sorted_[last]) > 0 && last + 1 < sorted_.size()) ++last;
    for (double& weight : weights_) weight = weight < sorted_[last] ? 0 : weight;
  }

  double temperature_;
  Index top_k_;
  double top_p_;
  std::vector<double> weights_;  // the logits, and then their unnormalised probabilities
  std::vector<double> sorted_;
};

}  // namespace hyperexpert
