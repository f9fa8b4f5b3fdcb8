#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "hyperexpert/backend/cpu/eigen_cholesky.hpp"
#include "hyperexpert/data/scaling.hpp"

namespace hyperexpert::detail {

/// The yardstick for a student: y − x ≈ (x ⊙ input − center) W + bias, by least squares with the
/// loss's weight for each token.
template <class B>
class LinearMap {
 public:
  /// Fits the rows, with the sums on back end B.
  LinearMap(const Cache& cache, const Scaling& scaling, std::span<const Index> rows)
      : d_(cache.width()), input_(Eigen::RowVectorXf::Map(scaling.input.data(), d_)) {
    // Any center gives the same map, and one near the mean keeps the sums well conditioned.
    CacheReader reader(cache);
    const Tokens& sample = reader.read(rows.first(std::min<std::size_t>(rows.size(), 256)));
    center_ = sample.table(sample.x).colwise().mean() * input_;

    const Index width = 2 * d_ + 1;
    Tensor<B, float> sums({d_ + 1, width});
    reader.for_each_piece(rows, 1024, [&](const Tokens& tokens, std::size_t /*first*/) {
      const Tensor<B, float> table = copy_to<B>(weighted_rows(tokens, scaling.weight));
      multiply_matrices<B>(
          Product<float>{d_ + 1, width, tokens.rows, transposed(table.data(), width),
                         matrix(table.data(), width), sums.mutable_data(), width, sums.data()});
    });
    // The least ridge that float arithmetic can solve with: channels may repeat, or be dead.
    for (float ridge = 1e-6F; !solve(copy_to<EigenCpu>(sums), ridge); ridge *= 10)
      require(ridge < 1, cache.name(), ": the values are too large to fit a linear map");
  }

  std::vector<float> change(const Tokens& tokens) const {
    const Table table = features_and_changes(tokens);
    std::vector<float> result(tokens.x.size());
    multiply_matrices<EigenCpu>(Product<float>{tokens.rows, d_, d_ + 1,
                                               matrix(table.data(), 2 * d_ + 1),
                                               matrix(weights_.data(), d_), result.data(), d_});
    return result;
  }

  using Row = Eigen::Array<float, 1, Eigen::Dynamic>;
  const Row& input() const { return input_; }
  const Row& center() const { return center_; }
  /// [d + 1, d]: W, and then the bias.
  const RowMajorMatrix<float>& weights() const { return weights_; }

 private:
  using Table = Tensor<EigenCpu, float>;

  /// A row [x ⊙ input − center, 1, y − x] for each token.
  Table features_and_changes(const Tokens& tokens) const {
    Table table = full<EigenCpu, float>({tokens.rows, 2 * d_ + 1}, 1);
    const auto x = tokens.table(tokens.x);
    as_mutable_eigen(table).leftCols(d_) = (x.rowwise() * input_).rowwise() - center_;
    as_mutable_eigen(table).rightCols(d_) = tokens.table(tokens.y) - x;
    return table;
  }

  /// The loss bounds the weight of a huge token from below. No linear map can make a huge change
  /// for one token and not for others, so here the weight goes on falling with the change.
  Table weighted_rows(const Tokens& tokens, const TokenWeight& weight) const {
    Table table = features_and_changes(tokens);
    auto rows = as_mutable_eigen(table);
    for (Index row = 0; row < tokens.rows; ++row) {
      const float energy = tokens.table(tokens.y).row(row).square().sum();
      const float excess = rows.row(row).tail(d_).squaredNorm() / (4 * weight.typical);
      rows.row(row) *= std::sqrt(weight(energy) / weight.factor / std::max(excess, 1.0F));
    }
    return table;
  }

  /// Scales the features to unit size, so that the ridge means the same for each.
  bool solve(const Table& table, float ridge) {
    const auto sums = as_eigen(table);
    const Eigen::VectorXf unit = (sums.diagonal().array() + 1e-6F * sums(d_, d_)).sqrt().inverse();
    Eigen::MatrixXf gram = unit.asDiagonal() * sums.leftCols(d_ + 1) * unit.asDiagonal();
    gram.diagonal().array() += ridge;
    const Eigen::LLT<Eigen::MatrixXf> factor(gram);
    const float pivot = factor.matrixLLT().diagonal().minCoeff();
    if (factor.info() != Eigen::Success || !(2 * pivot * pivot >= ridge)) return false;
    weights_ =
        unit.asDiagonal() * Eigen::MatrixXf(factor.solve(unit.asDiagonal() * sums.rightCols(d_)));
    return weights_.allFinite();
  }

  Index d_;
  Row input_;
  Row center_;
  RowMajorMatrix<float> weights_;
};

}  // namespace hyperexpert::detail
