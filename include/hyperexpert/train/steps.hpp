#pragma once

// The one step loop. It knows no particular model, data or loss, and no file.

#include <cmath>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "hyperexpert/mpi/gradients.hpp"
#include "hyperexpert/optim/clip.hpp"
#include "hyperexpert/optim/optimizer.hpp"
#include "hyperexpert/train/finite.hpp"

namespace hyperexpert {

class MetricsLog;

/// Keeps gradients that are not finite away from the weights.
class StepGuard {
 public:
  static constexpr Index patience = 20;

  /// Whether to take this step. Throws at the `patience`-th in a row that is not to be taken.
  bool accept(Index step, double gradient_norm) {
    skipped_ = std::isfinite(gradient_norm) ? 0 : skipped_ + 1;
    require(skipped_ < patience, "the gradient was not finite ", patience,
            " times in a row, up to step ", step,
            "; the last good checkpoint, if any, is kept. Try a lower learning rate");
    return healthy();
  }

  /// False after a skipped step: the weights may be its cause, so a checkpoint should wait.
  bool healthy() const { return skipped_ == 0; }

 private:
  Index skipped_ = 0;
};

/// A module of models that train on the same batches, with parameters "0.…", "1.…" and so on. Each
/// is clipped and guarded by itself, so it ends as it would alone.
template <class... Models>
struct SideBySide {
  std::vector<std::variant<Models...>> models;

  void visit(auto&& member) const {
    for (std::size_t i = 0; i < models.size(); ++i)
      std::visit([&](const auto& model) { member(std::to_string(i), model); }, models[i]);
  }
};

/// f(index, model) for each model of a SideBySide, or for any other module as a whole.
template <class M, class F>
void for_each_model(const M& models, const F& f) {
  std::size_t index = 0;
  if constexpr (detail::is_instance<M, SideBySide>) {
    models.visit([&](std::string_view /*name*/, const auto& model) { f(index++, model); });
  } else {
    f(index, models);
  }
}

struct TrainCallbacks {
  /// Training begins, or resumes, with `step` of `steps` done.
  std::function<void(const std::string& label, Index step, Index steps)> on_start = [](auto&&...) {
  };
  /// `step` steps are done.
  std::function<void(Index step, double loss)> on_step = [](auto&&...) {};
  /// A sentence for the user.
  std::function<void(const std::string& text)> on_note = [](auto&&...) {};
  /// Asked at every step. True ends the run, with a checkpoint if it has a folder.
  std::function<bool()> should_stop = [] { return false; };
};

/// What a step found. The numbers are the first model's, over the whole batch.
struct StepReport {
  Index step = 0;  // from 1
  double loss = 0;
  double gradient_norm = 0;
  bool skipped = false;  // by some model, whose gradient was not finite
};

struct StepPlan {
  Index steps = 0;
  std::function<double(Index step)> lr{};  // steps count from 0
  /// Leaves this rank's terms of the step's gradients, and returns its term of the loss.
  std::function<double(Index step)> differentiate{};
  /// After each step, on the rank that writes.
  std::function<void(const StepReport& report, MetricsLog& log)> log = [](auto&&...) {};
  double max_gradient_norm = 1;
};

namespace detail {

template <class M>
void require_not_diverged(const M& module, const std::string& label) {
  require_finite(module, label + " diverged, so try a lower `lr`");
}

/// Takes the plan's steps from `step` on, and calls after(report, stopping) after each. False if it
/// was asked to stop before the end.
template <class M, class After>
bool take_steps(const M& module, Optimizer& optimizer, const StepPlan& plan, Index step,
                const std::string& label, const TrainCallbacks& callbacks,
                const Communicator& ranks, const After& after) {
  callbacks.on_start(label, step, plan.steps);
  for (std::vector<StepGuard> guards; step < plan.steps;) {
    optimizer.zero_grad();
    optimizer.set_lr(plan.lr(step));
    double sums[] = {plan.differentiate(step), callbacks.should_stop() ? 1.0 : 0.0};
    all_reduce_gradients(ranks, module);
    ranks.sum(std::span(sums));
    StepReport report{++step, sums[0]};
    for_each_model(module, [&](std::size_t i, const auto& model) {
      const double norm = clip_grad_norm(model, plan.max_gradient_norm);
      if (i == 0) report.gradient_norm = norm;
      if (i == guards.size()) guards.emplace_back();
      if (guards[i].accept(step, norm)) return;
      report.skipped = true;
      for_each_parameter(model, [](auto /*name*/, auto& parameter) { parameter.zero_grad(); });
    });
    optimizer.step();

    const bool stopping = sums[1] > 0 && step < plan.steps;
    if (report.skipped)
      callbacks.on_note(concat(label, ": skipped step ", step, ", whose gradient is not finite"));
    after(report, stopping);
    callbacks.on_step(step, report.loss);
    if (stopping) return false;
  }
  require_not_diverged(module, label);
  return true;
}

}  // namespace detail
}  // namespace hyperexpert
