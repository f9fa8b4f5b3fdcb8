#pragma once

// Real activations have a few channels far larger than the rest, and a few huge tokens. So a
// student can train on u = x ⊙ input and the target (y − x) / output, which are of about unit size.

#include <algorithm>
#include <cmath>
#include <vector>

#include "hyperexpert/data/errors.hpp"
#include "hyperexpert/data/split.hpp"
#include "hyperexpert/nn/linear.hpp"

namespace hyperexpert {
namespace detail {

/// A token's weight in the loss. The next layer normalises y, so an error counts relative to it.
/// The bounds keep huge tokens in the loss, so that the cubic term learns to pass them by. Where it
/// cannot, their errors would drown all others, and `tail` lets the weight go on falling.
struct TokenWeight {
  float typical = 1;  // the median of ‖y‖²
  float factor = 1;   // which makes the identity's loss about 1
  float tail = 0;
  /// Relative to the smaller of x and y, with no lower bound. A huge token then counts where a
  /// block makes or removes it, and not where it only passes by. That needs a loss that bounds its
  /// pull.
  bool by_smaller = false;

  HX_KERNEL float operator()(float energy) const {
    const float size = energy / typical;
    return factor / clamp(size, 0.125F, select(tail * size > 4, tail * size, 4.0F));
  }

  HX_KERNEL float operator()(float x_energy, float y_energy) const {
    if (!by_smaller) return (*this)(y_energy);
    const float size = (x_energy < y_energy ? x_energy : y_energy) / typical;
    return factor / (size < 0.125F ? 0.125F : size);
  }
};

/// The median of the values above 0, or 1 if there are none.
inline double positive_median(std::vector<double> values) {
  std::erase_if(values, [](double value) { return value <= 0; });
  return values.empty() ? 1 : quantile(values, 0.5);
}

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

}  // namespace detail

/// The units that a student trains in, and each token's weight in its loss.
struct Scaling {
  std::vector<float> input;  // [d], exact in bfloat16
  float output = 1;
  bool rescales = false;  // if not, x and y stay as they are
  detail::TokenWeight weight{};
  /// How far a huge token lies from the nearest other, in typical tokens; 1 unless that is far. The
  /// huge tokens of real models are all but equal, and the cubic term learns to pass them by. Where
  /// each is new, it cannot.
  double outlier_gap = 1;

  /// Scales nothing.
  explicit Scaling(Index width) : input(static_cast<std::size_t>(width), 1) {}

  /// From a sample of the training rows.
  explicit Scaling(const Cache& cache, bool rescale = true) : Scaling(cache.width()) {
    CacheReader reader(cache);
    const Tokens& sample = reader.read(Split(cache.rows()).training_rows(4096));
    rescales = rescale;
    if (rescale) measure_channels(sample);
    measure_outlier_gap(sample);
    measure_tokens(sample);
  }

  /// Makes weights [..., d, stride] that were trained on u take x.
  template <class B, class T>
  void fold_input(const Tensor<B, T>& weights, Index stride = 1) const {
    detail::scale_weights(weights, 1, Tensor<B, float>({std::ssize(input)}, input), stride);
  }

  /// Makes a last layer that was trained on the target give y − x.
  template <class B, class T>
  void fold_output(const Linear<B, T>& layer) const {
    detail::scale_weights(layer.weight.value(), output);
    if (layer.bias) detail::scale_weights(layer.bias->value(), output);
  }

 private:
  static constexpr double far = 10;            // a huge token is this many times the typical size
  static constexpr Index enough_to_learn = 3;  // huge tokens in the sample

  /// A channel's size is its median, or more if it is often far above that. A dead one gets the
  /// typical size, so that it does not explode when it wakes.
  void measure_channels(const Tokens& sample) {
    std::vector<double> sizes;
    std::vector<double> column(static_cast<std::size_t>(sample.rows));
    for (Index i = 0; i < sample.width; ++i) {
      const float* value = sample.x.data() + i;
      for (Index row = 0; double& size : column) size = std::abs(value[sample.width * row++]);
      sizes.push_back(std::max(detail::quantile(column, 0.5), detail::quantile(column, 0.9) / 4));
    }
    const double typical = detail::positive_median(sizes);
    for (std::size_t i = 0; const double size : sizes) {
      input[i++] = bfloat16(1 / (size > 1e-4 * typical ? size : typical));
    }
  }

  void measure_tokens(const Tokens& sample) {
    std::vector<double> outputs;
    std::vector<double> changes;
    for (Index row = 0; row < sample.rows; ++row) {
      outputs.push_back(sample.output_energy(row));
      changes.push_back(sample.change_energy(row));
    }
    const double unit =
        rescales ? detail::positive_median(changes) / static_cast<double>(sample.width) : 1;
    output = static_cast<float>(std::sqrt(unit));
    weight.typical = static_cast<float>(detail::positive_median(outputs));
    const auto huge = std::count_if(outputs.begin(), outputs.end(), [&](double energy) {
      return energy > far * far * weight.typical;
    });
    if (huge < enough_to_learn) weight.tail = static_cast<float>(4 / (far * far));
    if (outlier_gap > 1) weight.tail = 1;
    double loss = 0;
    for (std::size_t row = 0; row < outputs.size(); ++row) {
      loss += weight(static_cast<float>(outputs[row])) * changes[row] / unit;
    }
    if (loss > 0) weight.factor = static_cast<float>(static_cast<double>(sample.rows) / loss);
  }

  void measure_outlier_gap(const Tokens& sample) {
    const Index d = sample.width;
    std::vector<float> u(input.size());
    // ‖u − u′‖ between two tokens, or ‖u‖ with no other.
    const auto distance = [&](Index token, Index other = -1) {
      for (Index i = 0; i < d; ++i) {
        u[i] = sample.x[token * d + i] * input[i];
        if (other >= 0) u[i] -= sample.x[other * d + i] * input[i];
      }
      return double{detail::as_vector(u.data(), d).norm()};
    };
    std::vector<double> sizes(static_cast<std::size_t>(sample.rows));
    for (Index row = 0; double& size : sizes) size = distance(row++);
    const double typical = detail::positive_median(sizes);
    std::vector<Index> huge;
    for (Index row = 0; row < sample.rows && huge.size() < 64; ++row) {
      if (sizes[row] > far * typical) huge.push_back(row);
    }
    if (std::ssize(huge) < enough_to_learn) return;
    std::vector<double> gaps;
    for (const Index token : huge) {
      double& gap = gaps.emplace_back(HUGE_VAL);
      for (const Index other : huge) {
        if (other != token) gap = std::min(gap, distance(token, other) / typical);
      }
    }
    if (const double gap = detail::quantile(gaps, 0.5); gap > far) outlier_gap = gap;
  }
};

}  // namespace hyperexpert
