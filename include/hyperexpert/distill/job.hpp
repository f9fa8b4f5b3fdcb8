#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/distill/budget.hpp"

namespace hyperexpert {
namespace detail {

/// Tells caches apart by where their sequences start.
inline std::string offsets_fingerprint(const Cache& cache) {
  const std::vector<Index> starts = cache.sequence_starts();
  std::uint64_t hash = 0;
  for (const Index row : starts) hash = random_bits(hash, static_cast<std::uint64_t>(row));
  return concat(starts.size(), " sequences, hash ", &std::hex, hash);
}

/// Reads all of a cache that takes a second or so, for its values that are not finite. In a larger
/// one, they show when training meets them.
inline void scan_if_small(const Cache& cache) {
  if (cache.rows() * cache.width() > (Index{1} << 28)) return;
  CacheReader reader(cache);
  const Index piece = ceil_div(1 << 16, cache.width());
  std::vector<Index> rows;
  for (Index first = 0; first < cache.rows(); first += piece) {
    rows.resize(static_cast<std::size_t>(std::min(piece, cache.rows() - first)));
    std::iota(rows.begin(), rows.end(), first);
    reader.read(rows);
  }
}

/// Checkpoints that are there already count as room, since the run replaces them.
inline void require_disk(const std::filesystem::path& out, double bytes) {
  std::filesystem::path existing = absolute(out);
  while (!exists(existing)) existing = existing.parent_path();
  require(is_directory(existing), "cannot write into ", out.string(), ": ", existing.string(),
          " is not a folder");
  auto room = static_cast<double>(space(existing).available);
  if (bytes > room && exists(out)) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(out)) {
      std::error_code gone;  // another rank may just have removed it
      const auto size = static_cast<double>(entry.file_size(gone));
      if (!gone && entry.path().filename().string().find("checkpoint") != std::string::npos)
        room += size;
    }
  }
  require(bytes <= room, out.string(), ": the experts and checkpoints need ",
          format_count(static_cast<Index>(bytes)), " bytes, but the disk has room for ",
          format_count(static_cast<Index>(room)));
}

/// A job's layers, and which of them are this process's. Layers are dealt to the ranks in turn or,
/// where there are more ranks than layers, ranks to the layers.
struct Job {
  std::vector<std::string> names;
  Communicator group;  // the ranks that share this one's layers
  std::vector<LayerJob> own;
  Metadata settings;
  Index width = 0;

  /// Checks headers and folders, and writes nothing.
  Job(const std::filesystem::path& cache, const std::filesystem::path& out,
      const DistillOptions& options, DType dtype, const Communicator& world)
      : names(layer_names(cache, options.layers)), settings(settings_of(options, dtype)) {
    const int groups = std::min(world.size(), static_cast<int>(names.size()));
    group = world.split(world.rank() % groups);
    for (const std::string& name : options.budget ? names : std::vector<std::string>{}) {
      settings["--layers"] += name + (name == names.back() ? "" : " ");
    }
    std::vector<Index> widths(names.size());
    for (auto i = static_cast<std::size_t>(world.rank() % groups); i < names.size();
         i += static_cast<std::size_t>(groups)) {
      Cache opened(layer_path(cache, names[i]), options.npy);
      Metadata all = settings;
      all["cache"] = fingerprint(opened);
      if (options.chunk > 1) all["offsets"] = offsets_fingerprint(opened);
      if (group.rank() == 0) widths[i] = opened.width();
      own.push_back(
          {i, names[i], std::move(opened), {layer_path(out, names[i]), options.run, all}});
    }
    world.sum(std::span(widths));
    width = widths.front();
    for (std::size_t i = 0; i < names.size(); ++i) {
      require(widths[i] == width, cache.string(), ": ", names[i], " has width ", widths[i],
              ", but ", names.front(), " has ", width, "; the layers of one model have one width");
    }
  }

  Index unfinished() const {
    return std::count_if(own.begin(), own.end(),
                         [](auto& layer) { return !layer.folder.finished(); });
  }
};

/// Refuses a job that the memory or the disk cannot hold.
template <class B, class T>
void require_room(const Job& job, const std::filesystem::path& out, const DistillOptions& options,
                  const Communicator& world) {
  std::vector<Sizes> grid = size_grid(job.width, options);
  const auto bytes = [&](std::size_t each) {
    double parameters = 0;
    for (const Sizes& sizes : grid) parameters += approximate_params(sizes);
    return parameters * static_cast<double>(options.baseline ? 2 * each : each);
  };
  const std::size_t master = std::same_as<T, Wide<T>> ? 0 : sizeof(Wide<T>);
  const std::size_t state = options.lean ? 2 * sizeof(T) : 2 * sizeof(Wide<T>) + master;
  if (!options.budget || !options.c.empty() || !options.b.empty() || !options.r.empty()) {
    require_memory<B>("an expert of these sizes", bytes(sizeof(T)));
  }
  if (options.budget) {
    static_cast<void>(BudgetRange(job.width, std::ssize(job.names), options));
    grid = {sizes_within(job.width, *options.budget / std::ssize(job.names), options)};
  }
  require_memory<B>("training experts of these sizes", bytes(2 * sizeof(T) + state));

  // A checkpoint lies beside the one before it until it is whole.
  const Index every = options.run.checkpoint_every;
  const Index checkpoints = every > 0 ? std::min<Index>((options.steps - 1) / every, 2) : 0;
  const auto d = static_cast<double>(job.width);
  const double files = bytes(sizeof(T)) + (options.baseline ? 16 * d * d : 0) + 65536;
  const double own =
      files * static_cast<double>(job.unfinished()) +
      bytes(sizeof(T) + state) * static_cast<double>(job.unfinished() > 0 ? checkpoints : 0);
  const double all = world.sum(job.group.rank() == 0 ? own : 0);
  if (world.rank() == 0) require_disk(out, all);
}

/// Each layer's parameters, from OUT/budget.json on a resume and otherwise from trial runs. None if
/// it was asked to stop.
template <class B, class T>
std::optional<std::vector<Index>> plan_budget(const Job& job, const std::filesystem::path& out,
                                              const DistillOptions& options,
                                              const DistillCallbacks& callbacks,
                                              const Communicator& world) {
  if (job.names.size() == 1) return std::vector{*options.budget};
  const std::filesystem::path file = out / "budget.json";
  for (const Record& saved : options.run.resume ? read_metrics(file) : std::vector<Record>{}) {
    require_same_options(file.string(), saved.at("settings"), job.settings);
    return saved.at("parameters").get<std::vector<Index>>();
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
  std::vector<Index> shares = share_budget(*options.budget, range, errors);
  if (world.rank() == 0) {
    make_folder(out);
    const Record plan{{"parameters", shares},
                      {"trial_parameters", {range.least, range.most}},
                      {"trial_errors", errors},
                      {"settings", job.settings}};
    write_file(file, plan.dump() + '\n');
  }
  return shares;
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
  const detail::Job job(cache, out, options, dtype_of<T>, world);
  detail::require_room<B, T>(job, out, options, world);
  const bool leads = job.group.rank() == 0;
  for (const detail::LayerJob& layer : job.own) {
    if (leads && !layer.folder.finished()) detail::scan_if_small(layer.cache);
  }
  world.barrier();
  if (options.run.overwrite && leads) {
    // All at once, or a resume would meet layers of the run before.
    for (const detail::LayerJob& layer : job.own) layer.folder.discard();
    if (world.rank() == 0) remove(out / "budget.json");
  }

  std::optional<std::vector<Index>> shares;
  if (options.budget) shares = detail::plan_budget<B, T>(job, out, options, callbacks, world);
  bool stopped = options.budget && !shares;
  for (const detail::LayerJob& layer : job.own) {
    if (layer.folder.finished()) callbacks.on_note(layer.label() + ": finished earlier");
    if (layer.folder.finished() || stopped) continue;
    const std::vector<detail::Candidate> candidates = detail::candidates_of(
        shares ? std::vector{detail::sizes_within(job.width, shares->at(layer.index), options)}
               : detail::size_grid(job.width, options),
        options.baseline);
    stopped = !detail::distill_layer<B, T>(layer, candidates, out, options, callbacks, job.group);
  }
  if (world.any(stopped)) return false;
  if (world.rank() == 0 && !job.names.front().empty()) {
    detail::job_report(read_distilled(out)).write(out / "report.html");
  }
  return true;
}

}  // namespace hyperexpert
