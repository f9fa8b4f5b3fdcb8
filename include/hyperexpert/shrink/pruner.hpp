#pragma once

// Drops an MLP's neurons, cheapest first, and refits the others by least squares: the Optimal Brain
// Surgeon (Hassibi and Stork, 1993), applied to whole neurons.
//
// With G the Gram matrix of the neurons, W the output matrix and M the sensitivity, dropping neuron
// j costs ½ W[:, j]ᵀ M W[:, j] / G⁻¹[j, j]. Dropping a set D subtracts G⁻¹[:, D] G⁻¹[D, D]⁻¹ times
// the rows D from all of Wᵀ, (M W)ᵀ and G⁻¹. So they share one table, and a step is one product.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "hyperexpert/backend/cpu.hpp"

namespace hyperexpert::detail {

using HostMatrix = Tensor<EigenCpu, float>;
using MatrixView = Eigen::Ref<RowMajorMatrix<float>>;
using ConstMatrixView = Eigen::Ref<const RowMajorMatrix<float>>;

/// c += a b on the library's kernels, which are faster than Eigen's under plain -O2.
inline void add_product(MatrixView c, const ConstMatrixView& a, const ConstMatrixView& b) {
  multiply_matrices<EigenCpu>(
      Product<float>{c.rows(), c.cols(), a.cols(), matrix(a.data(), a.outerStride()),
                     matrix(b.data(), b.outerStride()), c.data(), c.outerStride(), c.data()});
}

inline RowMajorMatrix<float> product(const ConstMatrixView& a, const ConstMatrixView& b) {
  RowMajorMatrix<float> c = RowMajorMatrix<float>::Zero(a.rows(), b.cols());
  add_product(c, a, b);
  return c;
}

/// By Gauss-Jordan elimination in double, from the lower triangle. A positive definite matrix needs
/// no pivoting. Eigen's Cholesky factors would add seconds to every build.
inline RowMajorMatrix<float> small_inverse(const ConstMatrixView& block) {
  const Index n = block.rows();
  RowMajorMatrix<double> a(n, n);
  for (Index i = 0; i < n; ++i) {
    for (Index j = 0; j <= i; ++j) a(i, j) = a(j, i) = block(i, j);
  }
  for (Index k = 0; k < n; ++k) {
    const double pivot = std::exchange(a(k, k), 1);
    require(pivot > 0, "the neurons' Gram matrix is not positive definite in float; raise `ridge`");
    a.row(k) /= pivot;
    for (Index i = 0; i < n; ++i) {
      if (i != k) a.row(i) -= std::exchange(a(i, k), 0) * a.row(k);
    }
  }
  return a.cast<float>();
}

/// Inverts a positive definite matrix in place, by sweeping blocks of it.
inline void invert(MatrixView a) {
  constexpr Index block = 128;
  for (Index top = 0; top < a.rows(); top += block) {
    const Index size = std::min<Index>(block, a.rows() - top);
    const RowMajorMatrix<float> pivot = small_inverse(a.block(top, top, size, size));
    const RowMajorMatrix<float> solved = product(pivot, a.middleRows(top, size));
    const RowMajorMatrix<float> columns = -a.middleCols(top, size);
    add_product(a, columns, solved);
    a.middleRows(top, size) = solved;
    a.middleCols(top, size) = solved.transpose();
    a.block(top, top, size, size) = -pivot;
  }
  a = -a;
}

class Pruner {
 public:
  /// `outputs` is Wᵀ [n, d]. The first `fixed` neurons are never dropped. The ridge acts as noise
  /// of that relative energy on each neuron, which keeps the refit near the teacher's weights.
  Pruner(const HostMatrix& gram, const ConstMatrixView& outputs, const ConstMatrixView& sensitivity,
         double ridge, Index fixed)
      : d_(outputs.cols()),
        fixed_(fixed),
        neurons_(static_cast<std::size_t>(outputs.rows())),
        table_(outputs.rows(), 2 * d_ + outputs.rows()) {
    std::iota(neurons_.begin(), neurons_.end(), 0);
    // Neurons of unit size keep float arithmetic accurate. A dead one gets a size near zero.
    const auto energies = as_eigen(gram).diagonal();
    sizes_ = (energies.array() + 1e-9F * energies.mean() + 1e-30F).sqrt();
    const Eigen::VectorXf unit = sizes_.cwiseInverse();
    auto inverse = table_.rightCols(size());
    inverse = unit.asDiagonal() * as_eigen(gram) * unit.asDiagonal();
    inverse.diagonal().setConstant(static_cast<float>(1 + ridge));
    invert(inverse);
    table_.leftCols(d_) = sizes_.asDiagonal() * outputs;
    table_.middleCols(d_, d_).setZero();
    add_product(table_.middleCols(d_, d_), table_.leftCols(d_), sensitivity);
  }

  Index size() const { return std::ssize(neurons_); }

  /// The total cost after each drop so far, starting with none.
  const std::vector<double>& costs() const { return costs_; }

  void narrow_to(Index width) {
    while (size() > width) drop(std::min(std::clamp<Index>(size() / 48, 16, 192), size() - width));
  }

  /// The neurons left, in ascending order, and their refitted rows of Wᵀ.
  std::pair<std::vector<Index>, RowMajorMatrix<float>> result() const {
    std::vector<Index> kept = neurons_;
    std::sort(kept.begin(), kept.end());
    RowMajorMatrix<float> outputs(size(), d_);
    for (Index row = 0; const Index neuron : neurons_) {
      const auto place = std::lower_bound(kept.begin(), kept.end(), neuron) - kept.begin();
      outputs.row(place) = table_.row(row++).head(d_) / sizes_[neuron];
    }
    return {std::move(kept), std::move(outputs)};
  }

 private:
  /// Two neurons may each be cheap only because the other stays, so a step's drops are chosen one
  /// at a time, exactly, within a pool of the cheapest.
  void drop(Index count) {
    const Index pool = std::min(3 * count, size() - fixed_);
    std::vector<std::pair<float, Index>> by_cost;
    for (Index row = fixed_; row < size(); ++row) {
      const float weight = table_.row(row).head(d_).dot(table_.row(row).segment(d_, d_));
      by_cost.emplace_back(weight / table_(row, 2 * d_ + row), row);
    }
    std::partial_sort(by_cost.begin(), by_cost.begin() + pool, by_cost.end());
    std::vector<Index> rows;
    for (const auto& entry : std::span(by_cost).first(static_cast<std::size_t>(pool)))
      rows.push_back(entry.second);

    move_to_end(cheapest_in_turn(rows, count));
    const Index left = size() - count;
    const RowMajorMatrix<float> pivot =
        -small_inverse(table_.block(left, 2 * d_ + left, count, count));
    add_product(table_.topLeftCorner(left, 2 * d_ + left),
                table_.block(0, 2 * d_ + left, left, count),
                product(pivot, table_.block(left, 0, count, 2 * d_ + left)));
    neurons_.resize(static_cast<std::size_t>(left));
  }

  /// The same elimination, on the pool's small blocks of G⁻¹ and of Wᵀ M W.
  std::vector<Index> cheapest_in_turn(const std::vector<Index>& pool, Index count) {
    const RowMajorMatrix<float> outputs = table_(pool, Eigen::seqN(0, d_));
    const RowMajorMatrix<float> weighted = table_(pool, Eigen::seqN(d_, d_)).transpose();
    Eigen::MatrixXd weights = product(outputs, weighted).cast<double>();
    Eigen::MatrixXd inverse = table_.middleCols(2 * d_, size())(pool, pool).cast<double>();
    Eigen::ArrayXd taken = Eigen::ArrayXd::Zero(std::ssize(pool));  // ∞ once it is
    std::vector<Index> chosen;
    while (std::ssize(chosen) < count) {
      Index j = 0;
      const double cost =
          (weights.diagonal().array().max(0) / inverse.diagonal().array().max(1e-12) + taken)
              .minCoeff(&j);
      require(std::isfinite(cost), "the block's weights or activations are not finite");
      costs_.push_back(costs_.back() + cost / 2);
      chosen.push_back(pool[static_cast<std::size_t>(j)]);
      taken[j] = HUGE_VAL;
      const Eigen::VectorXd share = inverse.col(j) / inverse(j, j);
      const Eigen::VectorXd half = weights.col(j) - weights(j, j) / 2 * share;
      const double pivot = inverse(j, j);
      for (Index i = 0; i < share.size(); ++i) {
        weights.col(i) -= share[i] * half + half[i] * share;
        inverse.col(i) -= pivot * share[i] * share;
      }
    }
    return chosen;
  }

  void move_to_end(std::vector<Index> rows) {
    std::sort(rows.rbegin(), rows.rend());
    auto live = table_.topLeftCorner(size(), 2 * d_ + size());
    for (Index end = size(); const Index row : rows) {
      live.row(row).swap(live.row(--end));
      std::swap(neurons_[static_cast<std::size_t>(row)], neurons_[static_cast<std::size_t>(end)]);
    }
    for (Index i = 0; i < size(); ++i) {
      for (Index end = size(); const Index row : rows)
        std::swap(live(i, 2 * d_ + row), live(i, 2 * d_ + --end));
    }
  }

  Index d_;
  Index fixed_;
  std::vector<Index> neurons_;   // the teacher's neuron in each live row
  RowMajorMatrix<float> table_;  // [Wᵀ | (M W)ᵀ | G⁻¹], for neurons of unit size
  Eigen::VectorXf sizes_;
  std::vector<double> costs_{0};
};

}  // namespace hyperexpert::detail
