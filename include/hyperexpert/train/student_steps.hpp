#pragma once

// What a student's steps on a cache consist of: their rate, and their gradients.

#include <algorithm>
#include <optional>
#include <utility>

#include "hyperexpert/ops/scale.hpp"
#include "hyperexpert/train/steps.hpp"
#include "hyperexpert/train/student.hpp"

namespace hyperexpert::detail {

/// Of the peak rate: up over a twentieth of the steps, or more of a short run, then straight to 0.
inline double rate_fraction(Index step, Index steps) {
  const Index warmup = std::max(steps / 20, std::clamp<Index>(steps / 4, 1, 20));
  return step < warmup ? static_cast<double>(step + 1) / static_cast<double>(warmup)
                       : static_cast<double>(steps - step) / static_cast<double>(steps - warmup);
}

/// A StepPlan's `differentiate`, for a student or several side by side. All that it is given must
/// outlive it.
template <class B, class T, class M, class Loss>
class BatchGradients {
 public:
  BatchGradients(const M& students, const Cache& cache, StreamOptions options, const Loss& loss,
                 const Communicator& ranks)
      : students_(students),
        cache_(cache),
        options_(std::move(options)),
        loss_(loss),
        ranks_(ranks) {}

  double operator()(Index step) {
    if (!stream_) {
      options_.first_step = step;
      batch_ = &stream_.emplace(cache_, options_, ranks_).next();
    }
    for_each_model(students_, [&](std::size_t i, const auto& student) {
      if (stream_->share().count == 0) return;
      tape_.clear();
      const auto loss = scale(tape_, loss_(tape_, predict(student, tape_, *batch_), *batch_),
                              stream_->share().fraction);
      tape_.backward(loss);
      if (i == 0) convert<B>(first_loss_.mutable_data(), loss.data(), 1);
    });
    // Before anything is read back, so that a GPU works during the upload.
    if (step + 1 < options_.steps) stream_->next();
    return first_loss_.item();
  }

 private:
  const M& students_;
  const Cache& cache_;
  StreamOptions options_;
  const Loss& loss_;
  const Communicator& ranks_;
  GrowingTape<B> tape_;
  std::optional<BatchStream<B, T>> stream_;
  const Batch<B, T>* batch_ = nullptr;
  Tensor<B, Wide<T>> first_loss_{Shape{}};
};

}  // namespace hyperexpert::detail
