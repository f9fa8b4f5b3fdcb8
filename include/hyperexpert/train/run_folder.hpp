#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "hyperexpert/io/checkpoint.hpp"
#include "hyperexpert/report/metrics_log.hpp"

namespace hyperexpert {
namespace detail {

inline void make_folder(const std::filesystem::path& path) {
  std::error_code error;
  create_directories(path, error);
  require(!error, "cannot make the folder ", path.string(), ": ", error.message());
}

/// Files keep distill's settings under keys such as --buffer-mib, and errors name `buffer_mib`.
inline void require_same_options(const std::string& path, const Metadata& saved,
                                 const Metadata& now) {
  const auto by_option = [](const Metadata& settings) {
    Metadata renamed;
    for (const auto& [key, value] : settings) {
      std::string name = key;
      std::replace(name.begin(), name.end(), '-', '_');
      renamed[key.starts_with("--") ? concat('`', name.substr(2), '`') : key] = value;
    }
    return renamed;
  };
  require_same_settings(path, by_option(saved), by_option(now));
}

}  // namespace detail

struct RunOptions {
  Index checkpoint_every = 1000;  // steps; 0: only when the run is stopped
  bool resume = false;            // go on from the checkpoint, or start afresh if there is none
  bool overwrite = false;         // start afresh in a folder that holds a run
};

/// The folder of one training run. It holds metrics.jsonl, which ends with a result once the run
/// has finished, and until then checkpoint.safetensors. Of several processes, all may construct
/// one and restore(); one calls the rest, once the others have done so.
class RunFolder {
 public:
  /// Writes nothing. `settings` are all that a resumed run must share with the one before.
  RunFolder(std::filesystem::path path, const RunOptions& options, Metadata settings)
      : path_(std::move(path)), options_(options), settings_(std::move(settings)) {
    require(!(options.resume && options.overwrite), "choose `resume` or `overwrite`, not both");
    require(options.checkpoint_every >= 0, "`checkpoint_every` must not be negative, but is ",
            options.checkpoint_every);
    require(options.resume || options.overwrite || !(exists(metrics()) || exists(checkpoint())),
            path_.string(),
            " already holds a run: use `resume` to go on with it, or `overwrite` to start over");
    for (auto& [name, value] : settings_) value = detail::valid_utf8(value);
    if (!options.resume) return;
    const std::vector<Record> records = read_metrics(metrics());
    finished_ = !records.empty() && records.back().contains("settings");
    if (finished_) {
      detail::require_same_options(path_.string(), records.back().at("settings"), settings_);
    } else if (exists(checkpoint())) {
      const Metadata saved = read_training_state(checkpoint()).settings;
      detail::require_same_options(checkpoint().string(), saved, settings_);
    }
  }

  const std::filesystem::path& path() const { return path_; }
  const Metadata& settings() const { return settings_; }
  std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path checkpoint() const { return path_ / "checkpoint.safetensors"; }

  /// Whether this resumes a run that has nothing left to do.
  bool finished() const { return finished_; }

  /// Loads the checkpoint, if this run resumes one. Otherwise the step is 0.
  template <class M>
  TrainingState restore(M& module, Optimizer& optimizer) const {
    if (!options_.resume || !exists(checkpoint())) return {};
    return load_checkpoint(checkpoint(), module, optimizer, settings_);
  }

  /// Forgets the run that the folder holds. Its weights stay until new ones replace them.
  void discard() const {
    remove(checkpoint());
    remove(metrics());
  }

  /// Makes the folder, and drops what it holds of steps after this one.
  MetricsLog start(Index step) const {
    detail::make_folder(path_);
    if (step == 0) discard();
    return MetricsLog(metrics(), step);
  }

  /// Whether a checkpoint is due after this many steps.
  bool due(Index step) const {
    return options_.checkpoint_every > 0 && step % options_.checkpoint_every == 0;
  }

  /// `step` steps are done. restore() gives `progress` back.
  template <class M>
  void save(const M& module, Optimizer& optimizer, Index step, Metadata progress = {}) const {
    save_checkpoint(checkpoint(), module, optimizer, {step, settings_, std::move(progress)});
  }

  /// Call it once the weights are saved. Logs {"event": "result", the figures, "settings"}.
  void finish(MetricsLog& log, const Record& figures) const {
    Record result{{"event", "result"}};
    result.update(figures);
    result["settings"] = settings_;
    remove(detail::partial_path(checkpoint()));  // of a run that was killed while it saved
    log.write(result);
    remove(checkpoint());
  }

 private:
  std::filesystem::path path_;
  RunOptions options_;
  Metadata settings_;
  bool finished_ = false;
};

}  // namespace hyperexpert
