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
#include <utility>
#include <vector>

#include "hyperexpert/walk/host_matrix.hpp"

namespace hyperexpert::detail {

class Pruner {
 public:
  /// `outputs` is Wᵀ [n, d]. The first `fixed` neurons are never dropped. The ridge acts as noise
  /// of that relative energy on each neuron, which keeps the refit near the teacher's weights.
  Pruner(const FloatMatrix& gram, const FloatMatrix& outputs, const FloatMatrix& sensitivity,
         double ridge, Index fixed)
      : d_(outputs.columns()),
        fixed_(fixed),
        neurons_(static_cast<std::size_t>(outputs.rows())),
        table_(size(), 2 * d_ + size()),
        outputs_(table_.block(0, 0, size(), d_)),
        weighted_(table_.block(0, d_, size(), d_)),
        inverse_(table_.block(0, 2 * d_, size(), size())) {
    std::iota(neurons_.begin(), neurons_.end(), 0);
    // Neurons of unit size keep float arithmetic accurate. A dead one gets a size near zero.
    float energy = 0;
    for (Index i = 0; i < size(); ++i) energy += gram(i, i);
    const float least = 1e-9F * (energy / static_cast<float>(size()));
    for (Index i = 0; i < size(); ++i) sizes_.push_back(std::sqrt(gram(i, i) + least + 1e-30F));
    inverse_.fill([&](Index i, Index j) {
      return i == j ? static_cast<float>(1 + ridge) : 1 / sizes_[i] * gram(i, j) * (1 / sizes_[j]);
    });
    invert(inverse_);
    outputs_.fill([&](Index i, Index j) { return sizes_[i] * outputs(i, j); });
    add_product(weighted_, outputs_, sensitivity);
  }

  Index size() const { return std::ssize(neurons_); }

  /// The total cost after each drop so far, starting with none.
  const std::vector<double>& costs() const { return costs_; }

  void narrow_to(Index width) {
    while (size() > width) drop(std::min(std::clamp<Index>(size() / 48, 16, 192), size() - width));
  }

  /// The neurons left, in ascending order, and their refitted rows of Wᵀ.
  std::pair<std::vector<Index>, FloatMatrix> result() const {
    std::vector<Index> kept = neurons_;
    std::sort(kept.begin(), kept.end());
    const FloatMatrix refitted(size(), d_);
    for (Index row = 0; row < size(); ++row) {
      const Index neuron = neurons_[row];
      const Index place = std::lower_bound(kept.begin(), kept.end(), neuron) - kept.begin();
      for (Index j = 0; j < d_; ++j) refitted(place, j) = outputs_(row, j) / sizes_[neuron];
    }
    return {std::move(kept), refitted};
  }

 private:
  /// Two neurons may each be cheap only because the other stays, so a step's drops are chosen one
  /// at a time, exactly, within a pool of the cheapest.
  void drop(Index count) {
    std::vector<std::pair<float, Index>> by_cost;
    for (Index row = fixed_; row < size(); ++row) {
      const float weight = as_vector(outputs_.row(row), d_).dot(as_vector(weighted_.row(row), d_));
      by_cost.emplace_back(weight / inverse_(row, row), row);
    }
    std::vector<Index> pool(static_cast<std::size_t>(std::min(3 * count, size() - fixed_)));
    std::partial_sort(by_cost.begin(), by_cost.begin() + std::ssize(pool), by_cost.end());
    for (std::size_t i = 0; i < pool.size(); ++i) pool[i] = by_cost[i].second;

    move_to_end(cheapest_in_turn(pool, count));
    const Index left = size() - count;
    const FloatMatrix half = product(inverse_root(inverse_.block(left, left, count, count)),
                                     table_.block(left, 0, count, 2 * d_ + left));
    add_product(table_.block(0, 0, left, 2 * d_ + left),
                flipped(half.block(0, 2 * d_, count, left), -1), half);
    neurons_.resize(static_cast<std::size_t>(left));
  }

  /// The same elimination, on the pool's small blocks of G⁻¹ and of Wᵀ M W. Both are kept
  /// transposed, so that a neuron's column lies in a row.
  std::vector<Index> cheapest_in_turn(const std::vector<Index>& pool, Index count) {
    const Index n = std::ssize(pool);
    const FloatMatrix products =
        product({n, d_, [&](Index i, Index j) { return outputs_(pool[i], j); }},
                {d_, n, [&](Index i, Index j) { return weighted_(pool[j], i); }});
    const HostMatrix<double> weights(n, n, [&](Index i, Index j) { return products(j, i); });
    const HostMatrix<double> inverse(n, n,
                                     [&](Index i, Index j) { return inverse_(pool[j], pool[i]); });
    std::vector<double> costs(pool.size());  // ∞ once a neuron is taken
    std::vector<double> share(pool.size());
    std::vector<double> half(pool.size());
    std::vector<Index> chosen;
    while (std::ssize(chosen) < count) {
      for (Index i = 0; i < n; ++i) {
        if (costs[i] != HUGE_VAL)
          costs[i] = std::max(weights(i, i), 0.0) / std::max(inverse(i, i), 1e-12);
      }
      const Index j = std::min_element(costs.begin(), costs.end()) - costs.begin();
      require(std::isfinite(costs[j]), "the block's weights or activations are not finite");
      costs_.push_back(costs_.back() + std::exchange(costs[j], HUGE_VAL) / 2);
      chosen.push_back(pool[j]);
      const double pivot = inverse(j, j);
      for (Index i = 0; i < n; ++i) {
        share[i] = inverse(j, i) / pivot;
        half[i] = weights(j, i) - weights(j, j) / 2 * share[i];
      }
      for (Index i = 0; i < n; ++i) {
        cpu::Team::for_each(n, [&](Index k) {
          weights(i, k) -= share[i] * half[k] + half[i] * share[k];
          inverse(i, k) -= pivot * share[i] * share[k];
        });
      }
    }
    return chosen;
  }

  void move_to_end(std::vector<Index> rows) {
    std::sort(rows.begin(), rows.end());
    std::reverse(rows.begin(), rows.end());
    for (Index end = size(); const Index row : rows) {
      if (row == --end) continue;
      std::swap_ranges(table_.row(row), table_.row(row) + 2 * d_ + size(), table_.row(end));
      std::swap(neurons_[row], neurons_[end]);
    }
    for (Index i = 0; i < size(); ++i) {
      for (Index end = size(); const Index row : rows)
        std::swap(inverse_(i, row), inverse_(i, --end));
    }
  }

  Index d_;
  Index fixed_;
  std::vector<Index> neurons_;  // the teacher's neuron in each live row
  FloatMatrix table_;           // the next three side by side, for neurons of unit size
  FloatMatrix outputs_;         // Wᵀ
  FloatMatrix weighted_;        // (M W)ᵀ
  FloatMatrix inverse_;         // G⁻¹
  std::vector<float> sizes_;
  std::vector<double> costs_{0};
};

}  // namespace hyperexpert::detail
