#pragma once

// The step loop with a run's folder: resuming, the log and checkpoints.

#include <optional>
#include <string>

#include "hyperexpert/train/run_folder.hpp"
#include "hyperexpert/train/steps.hpp"

namespace hyperexpert {

/// Where a run takes place. All ranks train, and the first of them writes.
struct RunContext {
  std::string label = "training";
  const RunFolder* folder = nullptr;  // none: nothing is resumed, saved or logged
  TrainCallbacks callbacks{};
  Communicator ranks{};
};

/// Resumes if it can, and takes the steps that are left. Returns the log, for RunFolder::finish, or
/// none if it was asked to stop first.
template <class M>
std::optional<MetricsLog> run_steps(const M& module, Optimizer& optimizer, const StepPlan& plan,
                                    const RunContext& context = {}) {
  const Index first = context.folder ? context.folder->restore(module, optimizer).step : 0;
  const RunFolder* folder = context.ranks.rank() == 0 ? context.folder : nullptr;
  MetricsLog log = folder && first >= plan.steps ? folder->start(first) : MetricsLog();
  if (first > 0)
    context.callbacks.on_note(detail::concat(context.label, ": resuming after step ", first));

  const auto keep_files = [&](const StepReport& report, bool stopping) {
    const Index step = report.step;
    // The run before stays until a step has shown that this one fits in memory.
    if (folder && step == first + 1) log = folder->start(first);
    if (report.skipped) log.write({{"event", "skipped"}, {"step", step}});
    if (!folder) return;
    plan.log(report, log);
    if (step < plan.steps && !report.skipped && (stopping || folder->due(step))) {
      detail::require_not_diverged(module, context.label);
      folder->save(module, optimizer, step);
    }
  };
  if (!detail::take_steps(module, optimizer, plan, first, context.label, context.callbacks,
                          context.ranks, keep_files))
    return std::nullopt;
  return log;
}

}  // namespace hyperexpert
