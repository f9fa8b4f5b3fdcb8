#pragma once

// Whose an output folder is. It is empty, or holds a job that is under way, whose settings lie in
// its work folder, or one that has finished, whose record has them.

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/staged_folder.hpp"
#include "hyperexpert/pretrained/earlier_save.hpp"
#include "hyperexpert/train/run_folder.hpp"
#include "hyperexpert/walk/model_result.hpp"

namespace hyperexpert::detail {

class JobFolder {
  using Path = std::filesystem::path;

 public:
  static constexpr const char* record_name = "result.json";

  JobFolder(Path path, std::string program)
      : path_(std::move(path)), program_(std::move(program)) {}

  const Path& path() const { return path_; }
  Path work() const { return path_ / ".work"; }

  /// Refuses a folder that holds anything but such a job, and writes nothing.
  HX_COLD void require_ours() const {
    require(!path_.empty(), "`out` is empty, but must name a folder");
    if (!exists(path_) || earlier()) return;
    require(is_directory(path_), path_.string(), " is not a folder: choose another `out`");
    for (const auto& entry : std::filesystem::recursive_directory_iterator(path_)) {
      const std::string name = entry.path().filename().string();
      const bool is_start =
          entry.path() == work() || (name.starts_with('.') && name.ends_with(".partial"));
      require(is_start, path_.string(), " already holds ", quote(name), ", which no run of ",
              program_, " wrote: choose a new or empty `out`");
    }
  }

  /// That of a job that has finished.
  HX_COLD std::optional<ModelResult> result() const {
    const std::optional<Record> record = read(path_ / record_name);
    return record ? std::optional(record->at("result").get<ModelResult>()) : std::nullopt;
  }

  /// Makes the folder that of a job with these settings. What such a job has done stays.
  HX_COLD void open(Metadata settings, bool overwrite) {
    require_ours();
    settings["program"] = program_;
    settings_ = std::move(settings);
    if (const std::optional<Record> before = earlier()) {
      const Metadata saved = before->at("settings");
      if (saved != settings_ && !overwrite) refuse(saved);
      {
        const StagedFolder settled(path_);
      }  // where a kill has left links
      if (saved == settings_ && result() && is_whole()) return tidy();
      reopen(saved == settings_);
    }
    make_folder(work());
    write_file(state(), text_of({{"settings", settings_}}));
    mark_unfinished(path_, program_);
  }

  std::string record(const ModelResult& result) const {
    return text_of({{"settings", settings_}, {"result", result}});
  }

  /// Call it once the model and its record are written.
  void tidy() const {
    remove_all(work());
    mark_finished(path_);
  }

 private:
  Path state() const { return work() / "job.json"; }

  static std::string text_of(const Record& record) { return record.dump(2) + '\n'; }

  HX_COLD static std::optional<Record> read(const Path& path) {
    if (!is_regular_file(path)) return std::nullopt;
    const Record record = Record::parse(source_text(path), nullptr, false);
    const bool is_ours = record.contains("settings") && record["settings"].contains("program");
    return is_ours ? std::optional(record) : std::nullopt;
  }

  std::optional<Record> earlier() const {
    const std::optional<Record> finished = read(path_ / record_name);
    return finished ? finished : read(state());
  }

  HX_COLD bool is_whole() const {
    try {
      return ModelFolder(path_).config.depth() > 0;
    } catch (const Error&) {  // a file was removed or cut off since
      return false;
    }
  }

  [[noreturn]] HX_COLD void refuse(const Metadata& saved) const {
    std::string differences;
    try {
      require_same_options(path_.string(), saved, settings_);
    } catch (const Error& error) {
      differences = error.what();
    }
    fail(differences, ". Use `overwrite` to start over, or choose another `out`");
  }

  /// Removes what the job before has left, but for the work and the shards of the same job. Its
  /// settings stay to the last, so that a kill leaves a folder that is still known.
  HX_COLD void reopen(bool is_same) const {
    const EarlierSave save(path_);
    const ModelFiles files = model_files(path_);
    std::vector<Path> outdated;
    for (const Path& name : files.kept) {
      require(save.wrote(name, path_), (path_ / name).string(),
              " is not as the run wrote it, and would be lost: move it away, or choose another "
              "`out`");
      outdated.push_back(name);
    }
    for (const Path& name : files.left) {
      if (save.wrote(name, path_)) outdated.push_back(name);
    }
    make_folder(work());
    if (result()) rename(path_ / record_name, state());
    mark_unfinished(path_, program_);
    for (const Path& name : outdated) remove(path_ / name);
    remove(path_ / weights_index);
    if (is_same) return;
    for (const Path& name : files.weights) remove(path_ / name);
    for (const Path& entry : list_folder(work())) {
      if (entry != state()) remove_all(entry);
    }
  }

  Path path_;
  std::string program_;
  Metadata settings_;
};

}  // namespace hyperexpert::detail
