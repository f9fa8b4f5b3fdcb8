#pragma once

// The yardstick for an expert: y − x ≈ (x ⊙ input − center) W + bias, by least squares.

#include <algorithm>
#include <span>
#include <vector>

#include "hyperexpert/data/scaling.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"

namespace hyperexpert::detail {

template <class B>
class LinearMap {
 public:
  /// Fits the rows, with the sums on back end B.
  LinearMap(const Cache& cache, const Scaling& scaling, std::span<const Index> rows)
      : d_(cache.width()), input_(scaling.input), center_(input_.size()) {
    // Any center gives the same map, and one near the mean keeps the sums well conditioned.
    CacheReader reader(cache);
    const Tokens& sample = reader.read(rows.first(std::min<std::size_t>(rows.size(), 256)));
    for (std::size_t at = 0, d = input_.size(); at < sample.x.size(); ++at)
      center_[at % d] += sample.x[at] * input_[at % d] / static_cast<float>(sample.rows);

    const Index width = 2 * d_ + 1;
    Tensor<B, float> sums({d_ + 1, width});
    reader.for_each_piece(rows, 1024, [&](const Tokens& tokens, std::size_t /*first*/) {
      const Tensor<B, float> table({tokens.rows, width}, features_and_changes(tokens));
      multiply_matrices<B>(
          Product<float>{d_ + 1, width, tokens.rows, transposed(table.data(), width),
                         matrix(table.data(), width), sums.mutable_data(), width, sums.data()});
    });
    // The least ridge that float arithmetic can solve with: channels may repeat, or be dead.
    for (float ridge = 1e-6F; !solve(copy_to<EigenCpu>(sums), ridge); ridge *= 10) {
      require(ridge < 1, cache.name(), ": the values are too large to fit a linear map");
    }
  }

  std::vector<float> change(const Tokens& tokens) const {
    const std::vector<float> table = features_and_changes(tokens);
    std::vector<float> result(tokens.x.size());
    multiply_matrices<EigenCpu>(Product<float>{tokens.rows, d_, d_ + 1,
                                               matrix(table.data(), 2 * d_ + 1),
                                               matrix(weights_.data(), d_), result.data(), d_});
    return result;
  }

  /// The same map as an expert with b = 2 d, because gelu(a) − gelu(−a) = a.
  GemmaHyperExpert<EigenCpu, float> as_expert() const {
    Rng rng;
    GemmaHyperExpert<EigenCpu, float> expert({.d = d_, .c = 1, .r = 1, .b = 2 * d_}, rng);
    const std::span<float> in = expert.b_fc.weight.value().mutable_span();
    const std::span<float> shift = expert.b_fc.bias->value().mutable_span();
    const std::span<float> out = expert.b_proj.weight.value().mutable_span();
    const std::size_t d = center_.size();
    std::fill(in.begin(), in.end(), 0.0F);
    for (std::size_t unit = 0; unit < 2 * d; ++unit) {
      const std::size_t i = unit % d;
      const float sign = unit < d ? 1 : -1;
      in[unit * d + i] = sign * input_[i];
      shift[unit] = -sign * center_[i];
      for (std::size_t j = 0; j < d; ++j) out[j * 2 * d + unit] = sign * weights_[i * d + j];
    }
    expert.b_proj.bias->value().assign(std::span(weights_).last(d));
    return expert;
  }

 private:
  /// A row [x ⊙ input − center, 1, y − x] for each token.
  std::vector<float> features_and_changes(const Tokens& tokens) const {
    const std::size_t d = center_.size();
    std::vector<float> table(static_cast<std::size_t>(tokens.rows) * (2 * d + 1));
    float* row = table.data();
    for (std::size_t at = 0; at < tokens.x.size(); at += d, row += 2 * d + 1) {
      for (std::size_t i = 0; i < d; ++i) {
        row[i] = tokens.x[at + i] * input_[i] - center_[i];
        row[d + 1 + i] = tokens.y[at + i] - tokens.x[at + i];
      }
      row[d] = 1;
    }
    return table;
  }

  /// Scales the features to unit size, so that the ridge means the same for each.
  bool solve(const Tensor<EigenCpu, float>& table, float ridge) {
    const auto sums = as_eigen(table);
    const Eigen::VectorXf unit = (sums.diagonal().array() + 1e-6F * sums(d_, d_)).rsqrt();
    Eigen::MatrixXf gram = unit.asDiagonal() * sums.leftCols(d_ + 1) * unit.asDiagonal();
    gram.diagonal().array() += ridge;
    const Eigen::LLT<Eigen::MatrixXf> factor(gram);
    const float pivot = factor.matrixLLT().diagonal().minCoeff();
    if (factor.info() != Eigen::Success || !(2 * pivot * pivot >= ridge)) return false;
    const Eigen::MatrixXf solved = factor.solve(unit.asDiagonal() * sums.rightCols(d_));
    weights_ = from_eigen(unit.asDiagonal() * solved).to_vector();
    return std::all_of(weights_.begin(), weights_.end(), is_finite);
  }

  Index d_;
  std::vector<float> input_;
  std::vector<float> center_;
  std::vector<float> weights_;  // [d + 1, d]: W, and then the bias
};

}  // namespace hyperexpert::detail
