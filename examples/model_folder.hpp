#pragma once

// The folders that train_lm and distill write, as the other examples read them.

#include <filesystem>
#include <hyperexpert/data/layer_folders.hpp>
#include <hyperexpert/io.hpp>
#include <map>
#include <string>

#include "text.hpp"

namespace example {

template <class B, class T>
hx::MicroDeepSeek<B, T> load_teacher(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "model.safetensors";
  auto model = hx::load_model<B, T>(file);
  hx::require(model.options().vocab_size == vocab_size, file.string(), " has a vocabulary of ",
              model.options().vocab_size, ", but these programs' tokens are the 256 bytes");
  return model;
}

/// The files FOLDER/layer_N/expert.safetensors, by N.
inline std::map<hx::Index, std::filesystem::path> expert_files(
    const std::filesystem::path& folder) {
  std::map<hx::Index, std::filesystem::path> files;
  for (const auto& [layer, name] : hx::layer_folders(folder))
    files[layer] = folder / name / "expert.safetensors";
  hx::require(
      !files.empty(), folder.string(),
      " has no layer_N/expert.safetensors; distill writes them from a folder of layer_N caches");
  return files;
}

template <class B, class T>
void splice_file(hx::MicroDeepSeek<B, T>& model, hx::Index layer,
                 const std::filesystem::path& file) {
  auto expert = hx::load_expert<B, T>(file);
  try {
    model.splice(layer, std::move(expert));
  } catch (const hx::Error& error) {
    throw hx::Error(file.string() + " does not match the model: " + error.what());
  }
}

/// The teacher with all of a folder's experts in it.
template <class B, class T>
hx::MicroDeepSeek<B, T> load_spliced(const std::filesystem::path& teacher,
                                     const std::filesystem::path& experts) {
  auto model = load_teacher<B, T>(teacher);
  for (const auto& [layer, file] : expert_files(experts)) splice_file(model, layer, file);
  return model;
}

}  // namespace example
