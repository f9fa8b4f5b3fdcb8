#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "hyperexpert/shrink/neuron_grams.hpp"
#include "hyperexpert/shrink/pruner.hpp"
#include "hyperexpert/shrink/widths.hpp"

namespace hyperexpert {

struct NeuronOptions {
  Index most_rows = INT64_MAX;  // of the cache's training rows
  /// The least ridge. An MLP that few tokens reach gets more: a tenth of its width over their
  /// count.
  double ridge = 0.01;
  /// The same for a routed expert that is narrower than d. Its neurons fire nearly apart, so what
  /// they seem to say of each other holds only on the cache's kind of text.
  double narrow_expert_ridge = 10;
};

/// Measures a teacher's neurons on a cache, to say what narrowing its MLPs costs, and to do it. The
/// sums run on back end B, and the choice on the host. The teacher must outlive it.
template <class B, class T>
class Neurons {
 public:
  Neurons(const HyperBlock<B, T>& teacher, const Cache& cache, const PredictedKl<B, T>& loss,
          const NeuronOptions& options = {})
      : teacher_(teacher), sensitivity_(loss.sensitivity().clone()) {
    detail::require_rate("Neurons", "ridge", options.ridge);
    detail::require_rate("Neurons", "narrow_expert_ridge", options.narrow_expert_ridge);
    detail::require_positive("Neurons", "most_rows", options.most_rows);
    const std::vector<Index> rows = Split(cache.rows()).training_rows(options.most_rows);
    for (const auto& gram : detail::neuron_grams(teacher, cache, rows, loss.weight())) {
      const bool is_narrow_expert = !grams_.empty() && gram.width() < teacher.form.d;
      const double least = is_narrow_expert ? options.narrow_expert_ridge : options.ridge;
      grams_.emplace_back(gram.divided_by(std::ssize(rows)));
      const double scarcity =
          static_cast<double>(gram.width()) / static_cast<double>(gram.rows() + 1);
      ridges_.push_back(std::max(least, scarcity / 10));
    }
  }

  const HyperBlock<B, T>& teacher() const { return teacher_; }

  /// For the base, and then each expert.
  std::vector<WidthCosts> costs() const {
    std::vector<WidthCosts> all(grams_.size());
    for (std::size_t i = 0; i < all.size(); ++i) {
      const auto& mlp = teacher_.mlps[i];
      if (mlp.width() == 0) continue;
      std::vector<double> costs = narrowed_pruner(i, 0).costs();
      for (double& cost : costs) cost /= 1 + ridges_[i];  // the ridge added to each neuron's energy
      const Index in_width = count_parameters(mlp) - (mlp.down.bias ? teacher_.form.d : 0);
      all[i] = {{costs.rbegin(), costs.rend()}, in_width / mlp.width(), i > 0};
    }
    return all;
  }

  /// A student with the best neurons of each MLP and its output matrix refitted, in memory of its
  /// own. An expert of width 0 is dropped.
  HyperBlock<B, T> narrowed(const std::vector<Index>& widths) const {
    require(widths.size() == grams_.size(), "narrowed: there are ", widths.size(),
            " widths, but the block has ", grams_.size(), " MLPs, counting its base");
    NamedTensors<B, T> tensors = teacher_.tensors();
    for (std::size_t i = 0; i < widths.size(); ++i) {
      const auto& mlp = teacher_.mlps[i];
      require(0 <= widths[i] && widths[i] <= mlp.width(), "narrowed: ", mlp.name, " has width ",
              mlp.width(), ", and cannot get ", widths[i]);
      if (widths[i] == 0) {
        std::erase_if(tensors,
                      [&](auto& entry) { return entry.first.starts_with(mlp.name + '.'); });
      } else if (widths[i] < mlp.width()) {
        narrow(i, widths[i], tensors);
      }
    }
    return {teacher_.form, detail::cloned(std::move(tensors))};
  }

 private:
  using Matrix = detail::FloatMatrix;

  HX_OUTLINE static Matrix on_host(const Tensor<B, T>& tensor) {
    return Matrix(copy_to<EigenCpu>(cast<float>(tensor)));
  }

  HX_OUTLINE static Tensor<B, T> on_device(const Matrix& values) {
    return cast<T>(copy_to<B>(values.tensor()));
  }

  /// M as the MLP's own output meets it: behind the multiplier and the later norms' weights.
  Matrix sensitivity_at(std::size_t i) const {
    Recorder<B>& tape = detail::inference_recorder<B>();
    const detail::Scope<B> scratch(tape);
    const auto& own = i == 0 ? teacher_.base_post_norm : teacher_.routed_post_norm;
    const auto both = multiply(tape, own.gains(tape), teacher_.post_norm.gains(tape));
    const Matrix gains = on_host(scale(tape, both, teacher_.form.multiplier).to_tensor());
    const auto cell = [&](Index row, Index j) {
      return gains(0, row) * sensitivity_(row, j) * gains(0, j);
    };
    return {teacher_.form.d, teacher_.form.d, cell};
  }

  /// An output bias is a first neuron that is always 1.
  detail::Pruner narrowed_pruner(std::size_t i, Index width) const {
    const auto& mlp = teacher_.mlps[i];
    const Index constant = detail::constant_neurons(mlp);
    const Index d = teacher_.form.d;
    const Matrix outputs(constant + mlp.width(), d);
    if (mlp.down.bias) outputs.block(0, 0, 1, d).fill(on_host(mlp.down.bias->value()));
    const Matrix down = on_host(mlp.down.weight.value());
    outputs.block(constant, 0, mlp.width(), d).fill([&](Index row, Index j) {
      return down(j, row);
    });
    detail::Pruner pruner(grams_[i], outputs, sensitivity_at(i), ridges_[i], constant);
    pruner.narrow_to(constant + width);
    return pruner;
  }

  void narrow(std::size_t i, Index width, NamedTensors<B, T>& tensors) const {
    const auto& mlp = teacher_.mlps[i];
    const Index constant = detail::constant_neurons(mlp);
    const Index d = teacher_.form.d;
    const auto result = narrowed_pruner(i, width).result();
    const Index* kept = result.first.data() + constant;
    const Matrix& outputs = result.second;
    tensors[mlp.name + ".down.weight"] =
        on_device({d, width, [&](Index row, Index j) { return outputs(constant + j, row); }});
    if (mlp.down.bias) tensors[mlp.name + ".down.bias"] = on_device({1, d, outputs}).reshape({d});
    for (const char* part : {".up.weight", ".up.bias", ".gate.weight", ".gate.bias"}) {
      const auto found = tensors.find(mlp.name + part);
      if (found == tensors.end()) continue;
      const Tensor<B, T> all = found->second;
      const Matrix rows = on_host(all.reshape({mlp.width(), all.size() / mlp.width()}));
      const auto cell = [&](Index row, Index j) { return rows(kept[row] - constant, j); };
      found->second = on_device({width, rows.columns(), cell}).reshape(all.shape().with(0, width));
    }
  }

  const HyperBlock<B, T>& teacher_;
  Matrix sensitivity_;
  std::vector<Matrix> grams_;
  std::vector<double> ridges_;
};

}  // namespace hyperexpert
