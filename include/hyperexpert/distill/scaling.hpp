#pragma once

// Real activations have a few channels far larger than the rest, and a few huge tokens. So an
// expert trains on u = x ⊙ input and the target (y − x) / output, which are of about unit size.

#include <algorithm>
#include <cmath>
#include <vector>

#include "hyperexpert/distill/metrics.hpp"
#include "hyperexpert/distill/split.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"

namespace hyperexpert::detail {

/// A token's weight in the loss. The next layer normalises y, so an error counts relative to it.
/// The bounds keep huge tokens in the loss: the cubic term would explode on them otherwise.
struct TokenWeight {
  float typical = 1;  // the median of ‖y‖²
  float factor = 1;   // which makes the identity's loss about 1

  HX_KERNEL float operator()(float energy) const {
    return factor / clamp(energy / typical, 0.125F, 4.0F);
  }
};

/// The median of the values above 0, or 1 if there are none.
inline double positive_median(std::vector<double> values) {
  std::erase_if(values, [](double value) { return value <= 0; });
  return values.empty() ? 1 : quantile(values, 0.5);
}

struct Scaling {
  std::vector<float> input;  // [d], exact in bfloat16
  float output = 1;
  TokenWeight weight{};
  /// How far a huge token lies from the nearest other, in typical tokens; 1 unless that is far. The
  /// huge tokens of real models are all but equal, and the cubic term learns to pass them by. Where
  /// each is new, it cannot.
  double scatter = 1;

  /// Scales nothing.
  explicit Scaling(Index width) : input(static_cast<std::size_t>(width), 1) {}

  /// From a sample of the training rows.
  explicit Scaling(const Cache& cache) {
    CacheReader reader(cache);
    const Tokens& sample = reader.read(Split(cache.rows()).training_rows(4096));
    measure_channels(sample);
    measure_tokens(sample);
    measure_scatter(sample);
  }

 private:
  /// A channel's size is its median, or more if it is often far above that. A dead one gets the
  /// typical size, so that it does not explode when it wakes.
  void measure_channels(const Tokens& sample) {
    std::vector<double> sizes;
    std::vector<double> column(static_cast<std::size_t>(sample.rows));
    for (Index i = 0; i < sample.width; ++i) {
      const float* value = sample.x.data() + i;
      for (Index row = 0; double& size : column) size = std::abs(value[sample.width * row++]);
      sizes.push_back(std::max(quantile(column, 0.5), quantile(column, 0.9) / 4));
    }
    const double typical = positive_median(sizes);
    for (const double size : sizes) {
      input.push_back(bfloat16(1 / (size > 1e-4 * typical ? size : typical)));
    }
  }

  void measure_tokens(const Tokens& sample) {
    std::vector<double> outputs(static_cast<std::size_t>(sample.rows));
    std::vector<double> changes(outputs.size());
    for (std::size_t row = 0, at = 0; row < outputs.size(); ++row) {
      for (Index i = 0; i < sample.width; ++i, ++at) {
        const double y = sample.y[at];
        outputs[row] += y * y;
        changes[row] += (y - sample.x[at]) * (y - sample.x[at]);
      }
    }
    const double unit = positive_median(changes) / static_cast<double>(sample.width);
    output = static_cast<float>(std::sqrt(unit));
    weight.typical = static_cast<float>(positive_median(outputs));
    double loss = 0;
    for (std::size_t row = 0; row < outputs.size(); ++row) {
      loss += weight(static_cast<float>(outputs[row])) * changes[row] / unit;
    }
    if (loss > 0) weight.factor = static_cast<float>(static_cast<double>(sample.rows) / loss);
  }

  void measure_scatter(const Tokens& sample) {
    constexpr double far = 10;
    const std::size_t d = input.size();
    const std::vector<float> origin(d);
    const auto distance = [&](const float* a, const float* b) {
      double sum = 0;
      for (std::size_t i = 0; i < d; ++i) sum += std::pow(double{input[i]} * (a[i] - b[i]), 2);
      return std::sqrt(sum);
    };
    std::vector<double> sizes;
    for (std::size_t at = 0; at < sample.x.size(); at += d) {
      sizes.push_back(distance(&sample.x[at], origin.data()));
    }
    const double typical = positive_median(sizes);
    std::vector<const float*> huge;
    for (std::size_t row = 0; row < sizes.size() && huge.size() < 64; ++row) {
      if (sizes[row] > far * typical) huge.push_back(&sample.x[row * d]);
    }
    if (huge.size() < 3) return;
    std::vector<double> gaps;
    for (const float* token : huge) {
      double& gap = gaps.emplace_back(HUGE_VAL);
      for (const float* other : huge) {
        if (other != token) gap = std::min(gap, distance(token, other) / typical);
      }
    }
    if (const double gap = quantile(gaps, 0.5); gap > far) scatter = gap;
  }
};

/// weights[i] *= factor · scale[i / stride % width]
template <class T>
struct ScaleAxis {
  T* weights;
  float factor;
  const float* scale;  // optional
  Index stride;
  Index width;

  HX_KERNEL void operator()(Index i) const {
    const float by = scale != nullptr ? factor * scale[i / stride % width] : factor;
    weights[i] = static_cast<T>(widen(weights[i]) * by);
  }
};

template <class B, class T>
void scale_weights(Tensor<B, T> weights, float factor, const Tensor<B, float>& scale = {},
                   Index stride = 1) {
  for_each_element<B>(weights.size(), ScaleAxis<T>{weights.mutable_data(), factor, scale.data(),
                                                   stride, scale.size()});
}

/// Turns an expert that was trained on scaled tokens into one for the tokens as they are.
template <class B, class T>
void fold(const Scaling& scaling, GemmaHyperExpert<B, T>& expert) {
  const Tensor<B, float> input({expert.options().d}, scaling.input);
  if (expert.input_scale) {
    scale_weights(*expert.input_scale, 1, input);
  } else {
    scale_weights(expert.enc.weight.value(), 1, input);
    scale_weights(expert.b_fc.weight.value(), 1, input);
    scale_weights(expert.g_u.weight.value(), 1, input, expert.options().c);  // as [r, d, c]
  }
  scale_weights(expert.g_v.weight.value(), scaling.output);
  scale_weights(expert.b_proj.weight.value(), scaling.output);
  scale_weights(expert.b_proj.bias->value(), scaling.output);
}

/// ŷ − x, for an expert that works in these scales. A chunked one needs each token's summary.
template <class B, class T>
std::vector<float> predict_change(const GemmaHyperExpert<B, T>& expert, const Scaling& scaling,
                                  const Tokens& tokens, const std::vector<float>& summaries = {}) {
  const auto scaled = [&](const std::vector<float>& values) {
    const Tensor<B, float> rows({tokens.rows, tokens.width}, values);
    scale_weights(rows, 1, Tensor<B, float>({tokens.width}, scaling.input));
    return cast<T>(rows);
  };
  Recorder<B>& tape = inference_recorder<B>();
  const Scope<B> scratch(tape);
  const Tensor<B, T> x = scaled(tokens.x).reshape({tokens.rows, 1, tokens.width});
  const Tensor<B, float> change = cast<float>(
      (summaries.empty() ? expert.change(tape, x) : expert.change(tape, x, scaled(summaries)))
          .to_tensor());
  scale_weights(change, scaling.output);
  return change.to_vector();
}

}  // namespace hyperexpert::detail
