#pragma once

// Tells what an earlier save left in a folder from what is somebody's work. A save lists its other
// files' fingerprints in the metadata of its weights, or of their index.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "hyperexpert/io/safetensors_writer.hpp"
#include "hyperexpert/pretrained/model_folder.hpp"

namespace hyperexpert::detail {

inline constexpr const char* saved_files_key = "hyperexpert_files";

/// FNV-1a, of a file's name and then its bytes.
class Fingerprint {
 public:
  Fingerprint(const std::filesystem::path& name, std::string_view bytes) {
    add(name.string() + '\0');
    add(bytes);
  }

  Fingerprint(const std::filesystem::path& name, const InputFile& file) : Fingerprint(name, "") {
    for (Index at = 0; at < file.size(); at += piece_elements) add(file.text(at, piece_elements));
  }

  std::string text() const { return std::to_string(hash_); }

 private:
  void add(std::string_view bytes) {
    for (const char byte : bytes)
      hash_ = (hash_ ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  }

  std::uint64_t hash_ = 0xcbf29ce484222325;
};

class EarlierSave {
  using Path = std::filesystem::path;

 public:
  HX_COLD explicit EarlierSave(Path folder) : folder_(std::move(folder)) {
    for (const char* name : {weights_file, weights_index}) {
      try {
        read_mark(name);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): missing or damaged, so not a save
      }
    }
  }

  bool exists() const { return !weights_.empty(); }

  /// Whether the save wrote this file as it is now. `source` is the folder of the model at hand.
  HX_COLD bool wrote(const Path& name, const Path& source) const {
    if (is_weights_file(name.string())) return weights_.contains(name.string());
    std::error_code error;
    if (!exists() || !is_regular_file(folder_ / name, error)) return false;
    const InputFile file(folder_ / name);
    if (listed_) return listed_->contains(Fingerprint(name, file).text());

    // A save with no list holds its config as we print one, and copies of its source's files.
    if (name == config_file) {
      const std::string text = source_text(folder_ / name);
      return Json::accept(text) && Json::parse(text).dump(2) + '\n' == text;
    }
    return is_regular_file(source / name, error) &&
           !equivalent(source / name, folder_ / name, error) &&
           Fingerprint(name, InputFile(source / name)).text() == Fingerprint(name, file).text();
  }

 private:
  HX_COLD void read_mark(const std::string& name) {
    const auto file = std::make_shared<const InputFile>(folder_ / name);
    Json index;
    Metadata metadata;
    if (name == weights_file) {
      metadata = parse_safetensors(file).metadata;
      // Release 0.2 wrote no list, but only our writer puts a tensor's offsets before its dtype.
      if (metadata == SafetensorsWriter().metadata &&
          file->text(0, 512).find(R"(":{"data_offsets":[)") != std::string::npos)
        weights_.insert(name);
    } else {
      index = read_json(*file, "the index", 0, static_cast<std::uint64_t>(file->size()));
      const JsonFields given = JsonFields(index, name).part("metadata");
      if (given.has(saved_files_key)) metadata[saved_files_key] = given.text(saved_files_key);
    }
    if (!metadata.contains(saved_files_key)) return;
    const std::vector<std::string> prints = words_of(metadata[saved_files_key]);
    listed_.emplace(prints.begin(), prints.end());
    weights_.insert(name);
    for (const Json& shard : index["weight_map"]) {
      if (shard.is_string()) weights_.insert(shard.get<std::string>());
    }
  }

  Path folder_;
  std::set<std::string> weights_;
  std::optional<std::set<std::string>> listed_;
};

}  // namespace hyperexpert::detail
