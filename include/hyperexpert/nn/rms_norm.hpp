#pragma once

#include "hyperexpert/nn/layer.hpp"
#include "hyperexpert/ops/rms_norm.hpp"

namespace hyperexpert {

struct RMSNormOptions {
  Index dim = 0;
  double eps = 1e-5;
  double offset = 0;  // Gemma 3 stores each weight less 1
};

/// y = x / √(mean(x²) + eps) ⊙ (offset + weight), over the last dimension
template <class B, class T>
class RMSNorm : public Layer<RMSNorm<B, T>, B, T> {
  static_assert(detail::check_layer_types<B, T>());

 public:
  static constexpr std::size_t tape_nodes = 1;

  Parameter<B, T> weight;  // [dim], 1 − offset at first

  explicit RMSNorm(const RMSNormOptions& options)
      : weight(full<B, T>({detail::require_positive("RMSNorm", "dim", options.dim)},
                          1 - options.offset)),
        eps_(options.eps),
        offset_(options.offset) {
    detail::require_rate("RMSNorm", "eps", eps_);
  }

  Variable<B, T> forward(Recorder<B>& tape, const Variable<B, T>& x) const {
    return rms_norm(tape, x, weight, eps_, offset_);
  }

  void visit(auto&& member) const { member("weight", weight); }

 private:
  double eps_;
  double offset_;
};

}  // namespace hyperexpert
