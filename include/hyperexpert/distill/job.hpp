#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/distill/layers.hpp"

namespace hyperexpert {
namespace detail {

/// OUT/budget.json's record on a resume, and otherwise a new one from trial runs. Its "parameters"
/// are each layer's. None if it was asked to stop.
template <class B, class T>
std::optional<Record> plan_budget(const Job& job, const std::filesystem::path& out,
                                  const DistillOptions& options, const DistillCallbacks& callbacks,
                                  const Communicator& world) {
  if (job.names.size() == 1) return Record{{"parameters", std::vector{*options.budget}}};
  const std::filesystem::path file = out / "budget.json";
  for (const Record& saved : options.run.resume ? read_metrics(file) : std::vector<Record>{}) {
    require_same_options(file.string(), saved.at("settings"), job.settings);
    return saved;
  }
  const BudgetRange range(job.width, std::ssize(job.names), options);
  std::vector<double> errors(2 * job.names.size());
  bool stopped = false;
  for (const LayerJob& layer : job.own) {
    if (stopped || job.group.rank() > 0) break;
    stopped = !run_trial<B, T>(layer, range, options, callbacks, &errors[2 * layer.index]);
  }
  if (world.any(stopped)) return std::nullopt;
  world.sum(std::span(errors));
  return Record{{"parameters", share_budget(*options.budget, range, errors)},
                {"trial_parameters", {range.least, range.most}},
                {"trial_errors", errors},
                {"settings", job.settings}};
}

/// Marks `out` as unfinished, and removes what the run will replace: all at once, or a resume would
/// meet layers of the run before.
inline void open_folder(const Job& job, const std::filesystem::path& out, const RunOptions& run,
                        const std::optional<Record>& plan, const Communicator& world) {
  if (!world.any(job.unfinished() > 0)) return;
  if (world.rank() == 0) {
    mark_unfinished(out, "distill");
    remove(out / "report.html");
    if (run.overwrite) remove(out / "budget.json");
  }
  world.barrier();
  for (const LayerJob& layer : job.own) {
    if (job.group.rank() > 0 || layer.folder.finished()) continue;
    if (run.overwrite) layer.folder.discard();
    if (run.overwrite || layer.folder.holds_run()) discard_side_files(out, layer.name);
    if (!layer.name.empty()) remove_if_empty(layer.folder.path());
  }
  world.barrier();
  if (world.rank() == 0 && plan && job.names.size() > 1)
    write_file(out / "budget.json", plan->dump() + '\n');
}

}  // namespace detail

/// Trains an expert on a cache, or on each of a folder of layer_N caches, and writes
/// expert.safetensors, metrics.jsonl and report.html to `out` or to its layer_N. All ranks of
/// `world` call it. Returns false if `callbacks.should_stop` ended it early; it can then resume.
template <class B, class T>
bool distill(const std::filesystem::path& cache, const std::filesystem::path& out,
             const DistillOptions& options = {}, const DistillCallbacks& callbacks = {},
             const Communicator& world = {}) {
  detail::check_options(options, dtype_of<T>);
  std::optional<FolderLock> lock;
  if (world.rank() == 0) lock.emplace(out);
  world.barrier();
  const detail::Job job(cache, out, options, dtype_of<T>, world);
  detail::require_room<B, T>(job, out, options, world);
  const bool leads = job.group.rank() == 0;
  for (const detail::LayerJob& layer : job.own) {
    if (leads && !layer.folder.finished()) detail::scan_if_small(layer.cache);
  }
  if (job.idle_ranks > 0) {
    callbacks.on_note(detail::concat(job.idle_ranks, " of ", world.size(),
                                     " ranks stay idle: use a multiple of the ", job.names.size(),
                                     " layers"));
  }

  std::optional<Record> plan;
  if (options.budget) plan = detail::plan_budget<B, T>(job, out, options, callbacks, world);
  if (options.budget && !plan) return false;
  const auto share = [&](const detail::LayerJob& layer) {
    return plan ? plan->at("parameters").at(layer.index).get<Index>() : 0;
  };
  const auto candidates = [&](const detail::LayerJob& layer) {
    return detail::candidates_of(
        plan ? std::vector{detail::sizes_within(job.width, share(layer), options)}
             : detail::size_grid(job.width, options),
        options.baseline);
  };
  if (world.any(world.rank() == 0 && options.run.overwrite && !is_empty(out)) && !job.own.empty()) {
    const auto& largest = *std::max_element(job.own.begin(), job.own.end(),
                                            [&](auto& a, auto& b) { return share(a) < share(b); });
    detail::rehearse<B, T>(largest.cache, candidates(largest), options, job.group);
  }
  detail::open_folder(job, out, options.run, plan, world);

  bool stopped = false;
  for (const detail::LayerJob& layer : job.own) {
    if (layer.folder.finished()) callbacks.on_note(layer.label() + ": finished earlier");
    if (layer.folder.finished() || stopped) continue;
    stopped =
        !detail::distill_layer<B, T>(layer, candidates(layer), out, options, callbacks, job.group);
  }
  if (world.any(stopped)) return false;
  if (world.rank() > 0) return true;
  if (!job.names.front().empty())
    detail::job_report(read_distilled(out)).write(out / "report.html");
  detail::mark_all_finished(out);
  return true;
}

}  // namespace hyperexpert
