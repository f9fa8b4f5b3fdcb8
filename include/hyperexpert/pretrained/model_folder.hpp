#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/pretrained/model_config.hpp"
#include "hyperexpert/pretrained/model_files.hpp"

namespace hyperexpert::detail {

/// Of the `hyperexpert` entry of a config, which describes the blocks that are not stock.
inline constexpr Index folder_format_version = 1;

/// A Hugging Face folder. Its files stay open, so a model can be saved whatever becomes of it.
struct ModelFolder {
  ModelConfig config;
  Safetensors weights;
  std::string prefix;     // of the language model's tensors, such as "model."
  std::string head_name;  // where a head that is not tied lies
  ExpertNames expert_names;
  std::map<std::filesystem::path, std::shared_ptr<const InputFile>> other_files;

  HX_COLD explicit ModelFolder(const std::filesystem::path& folder)
      : config(read_config(folder)),
        weights(find_weights(folder)),
        prefix(find_prefix()),
        head_name(prefix.starts_with("language_model.") && !weights.contains("lm_head.weight")
                      ? "language_model.lm_head.weight"
                      : "lm_head.weight"),
        expert_names(find_expert_names()) {
    const JsonFields entry = config.text().part("hyperexpert");
    if (entry.whole("format_version", 1) > folder_format_version)
      entry.refuse("format_version", "this release reads ", folder_format_version,
                   "; upgrade hyperexpert");
    for (const char* part : {"", "additional_chat_templates"}) {
      std::error_code absent;
      for (const auto& file : std::filesystem::directory_iterator(folder / part, absent)) {
        if (file.is_regular_file(absent) && goes_with_any_weights(file.path().filename().string()))
          other_files[part / file.path().filename()] = std::make_shared<InputFile>(file.path());
      }
    }
  }

  /// A Decoder's name for a tensor outside its blocks, as this folder spells it.
  std::string name_of(const std::string& own) const {
    constexpr std::string_view body = "model.";
    return own.starts_with(body) ? prefix + own.substr(body.size()) : head_name;
  }

  std::string layer_prefix(Index layer) const { return concat(prefix, "layers.", layer, '.'); }

  /// Of a block that is not stock, where Python's module for it lies.
  std::string block_prefix(Index layer, std::string_view home) const {
    const bool is_adapted = config.block_form(layer).multiplier != 1;
    return concat(layer_prefix(layer), home, is_adapted ? ".change." : ".");
  }

  /// Whether a tensor belongs to a wrapper's other models, such as its vision tower.
  bool is_foreign(const std::string& name) const {
    return config.is_wrapper() && !name.starts_with(prefix) && name != head_name;
  }

 private:
  static JsonFields read_config(const std::filesystem::path& folder) {
    std::error_code error;
    require(std::filesystem::is_directory(folder, error), folder.string(),
            ": this is not a folder. A model's folder holds config.json and safetensors files; "
            "`hf download NAME --local-dir FOLDER` fetches one");
    const InputFile file(folder / "config.json");
    file.refuse_lookalikes();
    return {read_json(file, "the config", 0, static_cast<std::uint64_t>(file.size())), file.name()};
  }

  std::filesystem::path find_weights(const std::filesystem::path& folder) const {
    const std::string named = config.whole().text("transformers_weights", weights_file);
    if (named != weights_file && named != weights_index && !config.text().has("hyperexpert"))
      config.whole().refuse("transformers_weights", "only ", weights_file,
                            " and its shards are read");
    std::error_code error;
    require(!exists(folder / "adapter_config.json", error), folder.string(),
            ": it has an adapter_config.json, but a Decoder does not implement adapters; merge it "
            "into the weights first");
    for (const char* name : {weights_file, weights_index}) {
      if (exists(std::filesystem::symlink_status(folder / name, error))) return folder / name;
    }
    fail(folder.string(), ": it has neither ", weights_file, " nor ", weights_index,
         ". If its weights are in another format, such as pytorch_model.bin, load it with "
         "transformers and call save_pretrained");
  }

  std::string find_prefix() const {
    for (const char* candidate :
         {"model.language_model.", "language_model.model.", "language_model.", "model.", ""}) {
      if (weights.contains(concat(candidate, "layers.0.input_layernorm.weight"))) return candidate;
    }
    fail(weights.path(),
         ": the tensor 'model.layers.0.input_layernorm.weight' is missing; the file holds ",
         list_names(weights.names()));
  }

  ExpertNames find_expert_names() const {
    for (Index layer = 0; layer < config.depth(); ++layer) {
      for (const ExpertNames& names : known_expert_names) {
        std::string gate = concat(layer_prefix(layer), names.gate);
        std::replace(gate.begin(), gate.end(), '#', '0');
        if (weights.contains(gate)) return names;
      }
    }
    return config.family().experts;
  }

  /// A tokenizer or a licence does. Weights in any format do not, nor the record of a run.
  static bool goes_with_any_weights(std::string_view name) {
    for (const std::string_view end :
         {".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx",
          ".onnx_data", ".h5", ".msgpack", ".ot"}) {
      if (name.ends_with(end)) return false;
    }
    return !name.ends_with(".partial") && name != "config.json" && name != "shrink.json" &&
           name != "report.html";
  }
};

}  // namespace hyperexpert::detail
