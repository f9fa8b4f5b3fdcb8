#pragma once

// Writes a model's folder: what it may replace there, what it takes along, and the one step in
// which the old model becomes the new.

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/staged_folder.hpp"
#include "hyperexpert/pretrained/earlier_save.hpp"

namespace hyperexpert {

struct SavedFolder {
  /// What lay beside the model where it was loaded, and was not copied. Relative to that folder.
  std::vector<std::filesystem::path> left_behind;
};

namespace detail {

/// They count from 1.
inline std::string shard_name(std::size_t number, std::size_t count) {
  const auto five_digits = [](std::size_t value) {
    return std::to_string(100'000 + value).substr(1);
  };
  return concat("model-", five_digits(number), "-of-", five_digits(count), ".safetensors");
}

/// It holds the folder against other writers for its life, and changes nothing until `write`.
class FolderWriter {
  using Path = std::filesystem::path;

 public:
  /// Refuses a folder that holds anything but hidden files and an earlier save, unless it may
  /// overwrite. Then the model there goes, and a card, a licence and unrelated files stay.
  HX_COLD FolderWriter(const Path& folder, const ModelFolder& origin, bool overwrite)
      : folder_(named(folder)),
        stage_(folder),
        origin_(origin),
        overwrite_(overwrite),
        copies_(origin.other_files),
        saved_{origin.left_files} {
    survey();
  }

  /// A file of the caller's own, in place of any of the origin's with that name.
  HX_COLD void add_text(const Path& name, const std::string& text) {
    copies_.erase(name);
    write_file(stage_.place(name), text);
    listed_ += Fingerprint(name, text).text() + ' ';
  }

  /// With all weights in one file.
  HX_COLD SavedFolder write(const Json& config, SafetensorsWriter weights) {
    stage_others(config);
    weights.metadata[saved_files_key] = listed_;
    weights.write(stage_.place(weights_file));
    return commit();
  }

  /// With finished safetensors files as its shards. They stay where they are too, and on the same
  /// disk take no more room.
  HX_COLD SavedFolder write(const Json& config, const std::vector<Path>& shards) {
    stage_others(config);
    Json places = Json::object();
    Index bytes = 0;
    for (std::size_t number = 0; const Path& shard : shards) {
      const std::string name = shard_name(++number, shards.size());
      const Safetensors file(shard);
      for (const std::string& tensor : file.names()) {
        require(!places.contains(tensor), file.path(), ": another shard holds ", quote(tensor));
        places[tensor] = name;
        bytes += file.shape(tensor).size() * stored(file, tensor).type.bytes;
      }
      std::error_code error;
      create_hard_link(shard, stage_.place(name), error);
      if (error) write_copy(stage_.place(name), InputFile(shard));
    }
    const Json index{{"metadata", {{"total_size", bytes}, {saved_files_key, listed_}}},
                     {"weight_map", places}};
    write_file(stage_.place(weights_index), index.dump(2) + '\n');
    return commit();
  }

 private:
  static Path named(const Path& folder) {
    require(!folder.empty(), "save_decoder: the folder's name is empty");
    return folder;
  }

  static bool is_prose(const Path& name) {
    return name == card_file || name == teachers_card_file || name.parent_path() == "LICENSES" ||
           is_legal_text(name.string());
  }

  /// Decides what becomes of each file that is in the folder.
  HX_COLD void survey() {
    const ModelFiles files = model_files(folder_);
    const EarlierSave earlier(folder_);
    std::vector<std::string> foreign;
    for (const auto* names : {&files.kept, &files.weights, &files.left}) {
      for (const Path& name : *names) {
        if (name.filename().string().starts_with('.')) continue;
        if (earlier.wrote(name, origin_.path) || (earlier.exists() && is_our_config(name))) {
          removed_.insert(name);
        } else if ((earlier.exists() || overwrite_) && is_same_as_copy(name)) {
          copies_.erase(name);  // and it stays off the list: it may be an edited card
        } else {
          foreign.push_back(name.string());
        }
      }
    }
    if (foreign.empty()) return;
    require(overwrite_, folder_.string(), ": it holds ", list_names(foreign),
            ", which no earlier save_decoder left there as it is now. Choose another folder, or "
            "pass {.overwrite = true}");

    const std::set<Path> kept(files.kept.begin(), files.kept.end());
    for (const Path name : foreign) {  // NOLINT(performance-implicit-conversion-in-loop)
      require(name != adapter_config_file, folder_.string(),
              ": its adapter_config.json would hide the model; move it, or choose another folder");
      const bool is_of_old_model = !files.weights.empty() && kept.contains(name) &&
                                   !is_prose(name) && name.extension() != ".py";
      if (is_of_old_model || is_weights_file(name.string()) || is_of_earlier_run(name)) {
        removed_.insert(name);
      } else if (is_prose(name)) {
        make_way_for(name);
      }
    }
  }

  /// The model was loaded with this config, so the new one has any edit of it.
  bool is_our_config(const Path& name) const {
    return name == config_file && Json::parse(source_text(folder_ / name), nullptr, false) ==
                                      origin_.config.whole().json();
  }

  bool is_same_as_copy(const Path& name) const {
    std::error_code error;
    return copies_.contains(name) && is_regular_file(folder_ / name, error) &&
           Fingerprint(name, *copies_.at(name)).text() ==
               Fingerprint(name, InputFile(folder_ / name)).text();
  }

  /// The record of `hyperexpert shrink`, its page, and its card if that has the recorded size.
  HX_COLD bool is_of_earlier_run(const Path& name) const {
    std::error_code error;
    if (!is_regular_file(folder_ / record_file, error)) return false;
    if (name != card_file) return name == record_file || name == "report.html";
    Json record = Json::parse(source_text(folder_ / record_file), nullptr, false);
    return record.contains("files") && record["files"].contains(card_file) &&
           record["files"][card_file] == file_size(folder_ / name, error);
  }

  /// Somebody's own card or licence stays, and the teacher's goes beside it.
  HX_COLD void make_way_for(const Path& name) {
    const auto copy = copies_.extract(name);
    if (copy.empty()) return;
    const Path beside = name.parent_path() / ("teacher_" + name.filename().string());
    std::error_code error;
    const bool is_free = removed_.contains(beside) || !exists(folder_ / beside, error);
    if (!is_free || !copies_.emplace(beside, copy.mapped()).second)
      saved_.left_behind.push_back(name);
  }

  HX_COLD void stage_others(const Json& config) {
    add_text(config_file, config.dump(2) + '\n');
    for (const auto& [name, file] : copies_) {
      write_copy(stage_.place(name), *file);
      listed_ += Fingerprint(name, *file).text() + ' ';
    }
  }

  SavedFolder commit() {
    stage_.commit(removed_, config_file);
    return saved_;
  }

  Path folder_;
  StagedFolder stage_;
  const ModelFolder& origin_;
  bool overwrite_;
  std::map<Path, std::shared_ptr<const InputFile>> copies_;
  SavedFolder saved_;
  std::set<Path> removed_;
  std::string listed_;  // the fingerprints of the staged files
};

}  // namespace detail
}  // namespace hyperexpert
