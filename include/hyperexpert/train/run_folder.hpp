#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/checkpoint.hpp"
#include "hyperexpert/report/metrics_log.hpp"
#include "hyperexpert/train/output_folder.hpp"

namespace hyperexpert {
namespace detail {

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

/// For those who read what a run wrote. A folder with no log, as one made by hand, passes.
inline void require_finished_run(const std::filesystem::path& folder) {
  const std::vector<Record> records = read_metrics(folder / "metrics.jsonl");
  const bool ended = !records.empty() && records.back().value("event", Record()) == "result";
  const auto program = unfinished_by(folder);
  require(!program && (ended || !exists(folder / "metrics.jsonl")), folder.string(),
          " is unfinished: ", program.value_or("the run that writes it"),
          " was interrupted, or is still running. Resume it, or run it again");
}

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
  /// `weights` names the file that the run leaves: without it, the run has not finished.
  RunFolder(std::filesystem::path path, const RunOptions& options, Metadata settings,
            std::string weights = "")
      : path_(std::move(path)),
        options_(options),
        settings_(std::move(settings)),
        weights_(std::move(weights)) {
    require(!(options.resume && options.overwrite), "choose `resume` or `overwrite`, not both");
    require(options.checkpoint_every >= 0, "`checkpoint_every` must not be negative, but is ",
            options.checkpoint_every);
    const bool has_weights = !weights_.empty() && exists(path_ / weights_);
    const bool has_report = exists(path_ / "report.html");
    require(
        options.overwrite || holds_run() || !(has_weights || has_report),
        (path_ / (has_weights ? weights_ : "report.html")).string(),
        " is there already, and is not of a run that can resume: use `overwrite` to replace it");
    require(options.resume || options.overwrite || !holds_run(), path_.string(),
            " already holds a run: use `resume` to go on with it, or `overwrite` to start over");
    for (auto& [name, value] : settings_) value = detail::valid_utf8(value);
    if (!options.resume) return;
    const std::vector<Record> records = read_metrics(metrics());
    finished_ = !records.empty() && records.back().contains("settings");
    if (finished_) {
      detail::require_same_options(path_.string(), records.back().at("settings"), settings_);
      finished_ = has_weights || weights_.empty();
    } else if (exists(checkpoint())) {
      const Metadata saved = read_training_state(checkpoint()).settings;
      detail::require_same_options(checkpoint().string(), saved, settings_);
    }
  }

  const std::filesystem::path& path() const { return path_; }
  const Metadata& settings() const { return settings_; }
  std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path checkpoint() const { return path_ / "checkpoint.safetensors"; }

  bool holds_run() const { return exists(metrics()) || exists(checkpoint()); }

  /// Whether this resumes a run that has nothing left to do.
  bool finished() const { return finished_; }

  /// Loads the checkpoint, if this run resumes one. Otherwise the step is 0.
  template <class M>
  TrainingState restore(M& module, Optimizer& optimizer) const {
    if (!options_.resume || !exists(checkpoint())) return {};
    return load_checkpoint(checkpoint(), module, optimizer, settings_);
  }

  /// Forgets the run that the folder holds. The log goes last, so that no file is left without it.
  void discard() const {
    if (!weights_.empty()) remove(path_ / weights_);
    remove(path_ / "report.html");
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
  std::string weights_;
  bool finished_ = false;
};

}  // namespace hyperexpert
