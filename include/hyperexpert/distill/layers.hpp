#pragma once

// The layers of a job, and the checks that come before any work.

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/distill/budget.hpp"

namespace hyperexpert::detail {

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

/// A job's layers, and which of them are this process's. Layers are dealt to the ranks in turn or,
/// where there are more ranks than layers, as many ranks to each layer. The rest stay idle: they
/// could not shorten the job, and the traffic would make their layers the slowest.
struct Job {
  std::vector<std::string> names;
  Communicator group;  // the ranks that share this one's layers
  std::vector<LayerJob> own;
  Metadata settings;
  Index width = 0;
  int idle_ranks = 0;

  /// Checks headers and folders, and writes nothing.
  Job(const std::filesystem::path& cache, const std::filesystem::path& out,
      const DistillOptions& options, DType dtype, const Communicator& world)
      : names(layer_names(cache, options.layers)), settings(settings_of(options, dtype)) {
    const int groups = std::min(world.size(), static_cast<int>(names.size()));
    idle_ranks = world.size() % groups;
    const bool idle = world.rank() >= world.size() - idle_ranks;
    group = world.split(idle ? groups : world.rank() % groups);
    require_whole_cache(cache);
    for (const std::string& name : options.budget ? names : std::vector<std::string>{}) {
      settings["--layers"] += name + (name == names.back() ? "" : " ");
    }
    std::vector<Index> widths(names.size());
    for (auto i = static_cast<std::size_t>(world.rank() % groups); !idle && i < names.size();
         i += static_cast<std::size_t>(groups)) {
      Cache opened(layer_path(cache, names[i]), options.npy);
      Metadata all = settings;
      all["cache"] = fingerprint(opened);
      if (options.chunk > 1) all["offsets"] = offsets_fingerprint(opened);
      if (group.rank() == 0) widths[i] = opened.width();
      RunFolder folder(layer_path(out, names[i]), options.run, all, "expert.safetensors");
      own.push_back({i, names[i], std::move(opened), std::move(folder)});
      require_same_origin(own.back());
      require_free_side_files(own.back(), out, options);
    }
    require_no_strays(out, options);
    require_free_report(out, options);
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

 private:
  void require_same_origin(const LayerJob& layer) const {
    const Metadata& origin = layer.cache.provenance();
    const Metadata& first = own.front().cache.provenance();
    if (origin.contains("teacher") && first.contains("teacher")) {
      require(origin.at("teacher") == first.at("teacher"), layer.cache.name(), " and ",
              own.front().cache.name(), " were captured from different models");
    }
    if (layer.name.empty() || !origin.contains("layer")) return;
    require(origin.at("layer") == std::to_string(std::stoll(layer.name.substr(6))),
            layer.cache.name(), " was captured from layer ", quote(origin.at("layer")));
  }

  static void require_free_side_files(const LayerJob& layer, const std::filesystem::path& out,
                                      const DistillOptions& options) {
    if (options.run.resume || options.run.overwrite) return;
    for (const std::string& model : side_models(layer.cache.width(), options)) {
      const auto file = layer_path(out / model, layer.name) / "expert.safetensors";
      require(!exists(file), file.string(), " is there already: use `overwrite` to replace it");
    }
  }

  /// The page over all layers is of an earlier run only if some layer has one.
  static void require_free_report(const std::filesystem::path& out, const DistillOptions& options) {
    if (options.run.overwrite || !exists(out / "report.html")) return;
    bool is_ours = exists(out / "metrics.jsonl");
    for (const auto& [number, name] : layer_folders(out))
      is_ours = is_ours || exists(out / name / "metrics.jsonl");
    require(is_ours, (out / "report.html").string(),
            " is there already, and is not of an earlier run: use `overwrite` to replace it");
  }

  void require_no_strays(const std::filesystem::path& out, const DistillOptions& options) const {
    if (!options.run.overwrite || !options.layers.empty()) return;
    for (const auto& [number, name] : layer_folders(out)) {
      require(std::count(names.begin(), names.end(), name) > 0 ||
                  !exists(out / name / "expert.safetensors"),
              "`overwrite` would leave ", (out / name).string(),
              " of the run before, since the cache has no such layer: remove it, or keep it by "
              "naming the others with `layers`");
    }
  }
};

/// The values that a step holds for each token: the batch, and the largest student's activations
/// and their gradients.
inline double activations_per_token(const std::vector<Sizes>& grid, const DistillOptions& options) {
  double most = 0;
  for (const Sizes& sizes : grid) {
    const auto real = [](Index size) { return static_cast<double>(size); };
    const double d = real(sizes.d);
    const double c = real(sizes.c);
    const double r = real(sizes.r);
    const double generated =
        sizes.chunk > 1 ? 4 * (c + r * d) / real(sizes.chunk) : 4 * c + 2 * r * c;
    most = std::max(most, 6 * d + 4 * real(sizes.b) + generated);
    if (options.baseline) most = std::max(most, 4 * d + 2 * approximate_params(sizes) / d);
  }
  return most;
}

/// For each parameter: two moments and, unless it is lean, a master copy of a narrow type.
template <class T>
std::size_t optimizer_bytes(const DistillOptions& options) {
  const std::size_t master = std::same_as<T, Wide<T>> ? 0 : sizeof(Wide<T>);
  return options.lean ? 2 * sizeof(T) : 2 * sizeof(Wide<T>) + master;
}

/// Refuses a job that the memory or the disk cannot hold.
template <class B, class T>
void require_room(const Job& job, const std::filesystem::path& out, const DistillOptions& options,
                  const Communicator& world) {
  std::vector<Sizes> grid = size_grid(job.width, options);
  const auto bytes = [&](std::size_t each) {
    double parameters = 0;
    for (const Sizes& sizes : grid) parameters += approximate_params(sizes);
    return parameters * static_cast<double>(options.baseline ? 3 * each : each);
  };
  const std::size_t state = optimizer_bytes<T>(options);
  if (!options.budget || !options.c.empty() || !options.b.empty() || !options.r.empty()) {
    require_memory<B>("an expert of these sizes", bytes(sizeof(T)));
  }
  if (options.budget) {
    const BudgetRange range(job.width, std::ssize(job.names), options);
    grid = {sizes_within(job.width, range.most, options)};
  }
  for (const Sizes& sizes : grid) require_enough_codes(sizes.c, sizes.top_k);
  const double training = bytes(2 * sizeof(T) + state);
  require_memory<B>("training experts of these sizes", training);
  const auto tokens = static_cast<double>(ceil_div(options.batch, job.group.size()));
  require_memory<B>("a step of these sizes with this `batch`",
                    training + tokens * activations_per_token(grid, options) * sizeof(T));
  for (const LayerJob& layer : job.own) {
    const auto cached = static_cast<double>(layer.cache.rows() * job.width);
    const auto buffer = static_cast<double>(options.buffer_mib << 18);
    require_memory<EigenCpu>("this `buffer_mib`", std::min(buffer, 3.6 * cached) * sizeof(T));
  }
  if (options.budget)
    grid = {sizes_within(job.width, *options.budget / std::ssize(job.names), options)};

  // A checkpoint lies beside the one before it until it is whole.
  const Index every = options.run.checkpoint_every;
  const Index checkpoints = every > 0 ? std::min<Index>((options.steps - 1) / every, 2) : 0;
  const auto d = static_cast<double>(job.width);
  const double files = bytes(sizeof(T)) + (options.baseline ? 16 * d * d : 0) + 65536;
  const double own =
      files * static_cast<double>(job.unfinished()) +
      bytes(sizeof(T) + state) * static_cast<double>(job.unfinished() > 0 ? checkpoints : 0);
  const double all = world.sum(job.group.rank() == 0 ? own : 0);
  if (world.rank() == 0) require_disk(out, "the experts and checkpoints", all, "checkpoint");
}

}  // namespace hyperexpert::detail
