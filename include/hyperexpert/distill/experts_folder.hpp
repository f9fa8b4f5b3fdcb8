#pragma once

// A folder of experts, as distill keeps it whole and as others read it.

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "hyperexpert/train/run_folder.hpp"

namespace hyperexpert {

/// The files FOLDER/layer_N/expert.safetensors, by N. It refuses a folder that is not whole.
inline std::map<Index, std::filesystem::path> expert_files(const std::filesystem::path& folder) {
  require_finished_run(folder);
  std::map<Index, std::filesystem::path> files;
  for (const auto& [layer, name] : layer_folders(folder)) {
    require_finished_run(folder / name);
    files[layer] = folder / name / "expert.safetensors";
    require(exists(files[layer]), files[layer].string(),
            " is missing: resume the run that wrote the folder, or remove ", name);
  }
  require(
      !files.empty(), folder.string(),
      " has no layer_N/expert.safetensors; distill writes them from a folder of layer_N caches");
  return files;
}

namespace detail {

/// OUT/dense, OUT/linear and a sweep's folders, which are laid out like OUT. One with a report is
/// another run's.
inline std::vector<std::filesystem::path> side_folders(const std::filesystem::path& out) {
  std::vector<std::filesystem::path> found;
  for (const std::filesystem::path& path : list_folder(out)) {
    const std::string name = path.filename().string();
    const bool named = name == "dense" || name == "linear" || name.starts_with("dense_c") ||
                       name.starts_with("expert_c");
    if (named && is_directory(path) && !exists(path / "report.html")) found.push_back(path);
  }
  return found;
}

/// A model's file, with its folder made. Other models than "expert" lie in side folders.
inline std::filesystem::path model_file(const std::filesystem::path& out, const std::string& model,
                                        const std::string& layer) {
  if (model != "expert") mark_unfinished(out / model, "distill");
  const auto folder = layer_path(model == "expert" ? out : out / model, layer);
  make_folder(folder);
  return folder / "expert.safetensors";
}

/// Removes a layer's baselines and sweep.
inline void discard_side_files(const std::filesystem::path& out, const std::string& layer) {
  for (const std::filesystem::path& side : side_folders(out)) {
    const auto folder = layer_path(side, layer);
    if (!exists(folder / "expert.safetensors") || exists(folder / "metrics.jsonl")) continue;
    mark_unfinished(side, "distill");
    remove(folder / "expert.safetensors");
    remove_if_empty(folder);
  }
}

inline void mark_all_finished(const std::filesystem::path& out) {
  for (const std::filesystem::path& side : side_folders(out)) {
    mark_finished(side);
    remove_if_empty(side);
  }
  mark_finished(out);
}

}  // namespace detail
}  // namespace hyperexpert
