#pragma once

// The folders that train_lm and distill write, as the other examples read them.

#include <bit>
#include <cstdint>
#include <filesystem>
#include <hyperexpert/distill/experts_folder.hpp>
#include <hyperexpert/io.hpp>
#include <hyperexpert/train/finite.hpp>
#include <string>

#include "text.hpp"

namespace example {

template <class B, class T>
hx::MicroDeepSeek<B, T> load_teacher(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "model.safetensors";
  hx::require_finished_run(folder);
  auto model = hx::load_model<B, T>(file);
  hx::require_finite(model, file.string());
  hx::require(model.options().vocab_size == vocab_size, file.string(), " has a vocabulary of ",
              model.options().vocab_size, ", but these programs' tokens are the 256 bytes");
  return model;
}

/// Names a model's weights, whatever its folder. They count as bfloat16, so also whatever their
/// type.
inline std::string teacher_fingerprint(const std::filesystem::path& folder) {
  const hx::Safetensors file(folder / "model.safetensors");
  std::uint64_t hash = 0;
  for (const std::string& name : file.names()) {
    if (file.dtype(name).find('F') == std::string::npos) continue;  // not floats, so not weights
    for (const hx::bfloat16 value : file.read<hx::EigenCpu, hx::bfloat16>(name).to_vector())
      hash = hx::Rng(hash + std::bit_cast<std::uint32_t>(static_cast<float>(value))).next();
  }
  return std::to_string(hash);
}

/// Checks what an expert's file says of its origin, if it says anything.
inline void require_origin(const std::filesystem::path& file, const hx::Metadata& expected) {
  for (const auto& [key, value] : hx::provenance_of(hx::Safetensors(file))) {
    hx::require(value == expected.at(key), file.string(), " was distilled from another ", key,
                ": it has ", value, ", but here the ", key, " is ", expected.at(key));
  }
}

template <class B, class T>
void splice_file(hx::MicroDeepSeek<B, T>& model, hx::Index layer,
                 const std::filesystem::path& file) {
  auto expert = hx::load_expert<B, T>(file);
  hx::require_finite(expert, file.string());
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
  const std::string fingerprint = teacher_fingerprint(teacher);
  for (const auto& [layer, file] : hx::expert_files(experts)) {
    splice_file(model, layer, file);
    require_origin(file, {{"teacher", fingerprint}, {"layer", std::to_string(layer)}});
  }
  return model;
}

}  // namespace example
