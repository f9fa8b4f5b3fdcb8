#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "hyperexpert/distill/loss.hpp"
#include "hyperexpert/distill/recipe.hpp"
#include "hyperexpert/distill/step_guard.hpp"
#include "hyperexpert/distill/stream.hpp"
#include "hyperexpert/mpi/gradients.hpp"
#include "hyperexpert/optim/clip.hpp"

namespace hyperexpert::detail {

/// What a step found. The numbers are the first student's, over the whole batch.
struct StepReport {
  double loss = 0;
  double gradient_norm = 0;
  bool skipped = false;  // by some student, whose gradient was not finite
  bool stop = false;     // some rank wants to
};

/// Trains a layer's students side by side, on the same batches. Each ends as it would alone.
template <class B, class T>
class Trainer {
  Scaling scaling_;
  /// The generated term grows as x³ and the base as x, so this keeps them level on scattered
  /// tokens.
  double damping_;

 public:
  using Expert = GemmaHyperExpert<B, T>;

  std::vector<Expert> experts;
  AdamW optimizer;

  /// The cache and the options must outlive it. Every rank builds the same weights from the seed.
  Trainer(const Cache& cache, const std::vector<Student>& students, const DistillOptions& options,
          Communicator ranks)
      : scaling_(cache),
        damping_(options.normalize ? 1 : 1 / scaling_.scatter),
        experts(fresh_experts(students, options)),
        optimizer(experts, optimizer_options(students, damping_, options.lean)),
        cache_(cache),
        students_(students),
        options_(options),
        ranks_(std::move(ranks)),
        chunking_(cache, options.chunk),
        batch_chunks_(options.batch / options.chunk),
        losses_({std::ssize(students)}),
        norms_(students.size()),
        guards_(students.size()) {}

  /// Starts to read, for the steps after the first `step`.
  void seek(Index step) {
    const Share share = ranks_.share(batch_chunks_);
    step_ = step;
    stream_.emplace(cache_, scaling_,
                    StreamPlan{options_.seed, options_.buffer_mib << 20, batch_chunks_, share.first,
                               share.first + share.count, step, options_.steps, options_.chunk});
    batch_ = Batch<B, T>::uninitialized(share.count, cache_.width(), options_.chunk);
    stream_->next(batch_);
  }

  StepReport step(bool wants_to_stop) {
    optimizer.zero_grad();
    for (std::size_t i = 0; i < experts.size() && batch_.weight.size() > 0; ++i) differentiate(i);
    all_reduce_gradients(ranks_, experts);
    for (std::size_t i = 0; i < experts.size(); ++i) {
      norms_[i] = {};
      norms_[i] = clip_grad_norm(experts[i], max_gradient_norm);
    }
    // Before anything is read back, so that a GPU works during the upload.
    if (step_ + 1 < options_.steps) stream_->next(batch_);

    double sums[] = {static_cast<double>(losses_.slice(0, 1).item()), wants_to_stop ? 1.0 : 0.0};
    ranks_.sum(std::span(sums));
    StepReport report{sums[0], norms_.front(), false, sums[1] > 0};
    for (std::size_t i = 0; i < experts.size(); ++i) {
      if (guards_[i].accept(step_ + 1, norms_[i])) continue;
      report.skipped = true;
      for_each_parameter(experts[i], [](auto /*name*/, auto& parameter) { parameter.zero_grad(); });
    }
    optimizer.set_lr(peak_rate(cache_.width(), options_) * rate_fraction(step_++, options_.steps));
    optimizer.step();
    return report;
  }

  /// Ends training: from here on, the experts take tokens as they are.
  void fold_scales() {
    stream_.reset();
    for (Expert& expert : experts) fold(scaling_, expert);
    scaling_ = Scaling(cache_.width());
  }

  Errors errors(std::size_t student, std::span<const Index> rows) const {
    CacheReader reader(cache_);
    auto row = rows.begin();
    return measure_errors(cache_, rows, [&](const Tokens& tokens) {
      std::vector<float> summaries;
      for (Index i = 0; i < tokens.rows && students_[student].sizes.chunk > 1; ++i) {
        const std::vector<float> summary = read_summary(reader, chunking_.chunk_of(*row++));
        summaries.insert(summaries.end(), summary.begin(), summary.end());
      }
      return predict_change(experts[student], scaling_, tokens, summaries);
    });
  }

  const Scaling& scaling() const { return scaling_; }
  bool damped() const { return damping_ < 1; }

 private:
  std::vector<Expert> fresh_experts(const std::vector<Student>& students,
                                    const DistillOptions& options) const {
    std::vector<Expert> fresh;
    for (const Student& student : students) {
      Rng rng(options.seed);
      const Expert& expert = fresh.emplace_back(student.sizes, rng);
      scale_weights(expert.g_u.weight.value(),
                    student.dense || options.base_only
                        ? 0
                        : static_cast<float>(damping_) * generator_shrink(student.sizes));
    }
    return fresh;
  }

  Variable<B, T> predict(std::size_t i) {
    if (students_[i].dense || options_.base_only) return experts[i].base(tape_, batch_.input);
    if (options_.chunk == 1) return experts[i].change(tape_, batch_.input);
    const Shape chunks{batch_.summary.shape()[0], options_.chunk, cache_.width()};
    return experts[i].change(tape_, batch_.input.reshape(chunks), batch_.summary);
  }

  void differentiate(std::size_t i) {
    tape_.clear();
    const auto loss = weighted_error(tape_, predict(i), batch_.target, batch_.weight,
                                     1 / static_cast<double>(batch_chunks_ * options_.chunk));
    tape_.backward(loss);
    B::copy(losses_.mutable_data() + i, loss.data(), sizeof(Wide<T>));
  }

  const Cache& cache_;
  std::vector<Student> students_;
  const DistillOptions& options_;
  Communicator ranks_;
  Chunking chunking_;
  Index batch_chunks_;
  Index step_ = 0;
  std::optional<TokenStream<T>> stream_;
  Batch<B, T> batch_;
  Tape<B, Expert::tape_nodes + 1> tape_;
  Tensor<B, Wide<T>> losses_;  // this rank's terms
  std::vector<GradientNorm> norms_;
  std::vector<StepGuard> guards_;
};

}  // namespace hyperexpert::detail
