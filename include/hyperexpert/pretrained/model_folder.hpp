#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/io/weights.hpp"
#include "hyperexpert/pretrained/model_config.hpp"
#include "hyperexpert/pretrained/model_files.hpp"

namespace hyperexpert::detail {

/// Of the `hyperexpert` entry of a config, which describes the blocks that are not stock.
inline constexpr Index folder_format_version = 1;

/// What the names of a language model's tensors may begin with.
inline constexpr std::array model_prefixes{"model.language_model.", "language_model.model.",
                                           "language_model.", "model.", ""};

HX_COLD JsonFields read_fields(const InputFile& file) {
  file.refuse_lookalikes();
  return {read_json(file, "the config", 0, static_cast<std::uint64_t>(file.size())), file.name()};
}

/// What to do about an adapter that lies beside the weights.
enum class Adapters : std::uint8_t { refused, loaded_by_caller };

/// A Hugging Face folder. Its files stay open, so a model can be saved whatever becomes of it.
struct ModelFolder {
  ModelConfig config;
  Safetensors weights;
  std::string prefix;     // of the language model's tensors, such as "model."
  std::string head_name;  // where a head that is not tied lies
  ExpertNames expert_names;
  std::map<std::filesystem::path, std::shared_ptr<const InputFile>> other_files;
  std::vector<std::filesystem::path> left_files;  // what does not go with other weights
  std::filesystem::path path;

  HX_COLD explicit ModelFolder(const std::filesystem::path& folder,
                               Adapters adapters = Adapters::refused)
      : config(read_config(folder)),
        weights(find_weights(folder)),
        prefix(find_prefix()),
        head_name(prefix.starts_with("language_model.") && !weights.contains("lm_head.weight")
                      ? "language_model.lm_head.weight"
                      : "lm_head.weight"),
        expert_names(find_expert_names()),
        path(absolute(folder)) {
    require(adapters != Adapters::refused || !has_adapter(), folder.string(),
            ": it has an adapter_config.json, which would be left out here; merge the adapter into "
            "the weights first");
    const JsonFields entry = config.text().part("hyperexpert");
    if (entry.whole("format_version", 1) > folder_format_version)
      entry.refuse("format_version", "this release reads ", folder_format_version,
                   "; upgrade hyperexpert");
    open_other_files(folder);
  }

  /// The config's, with what the other files add. As in transformers, a stored head that differs
  /// from the embedding is not tied, whatever the config says.
  HX_COLD DecoderOptions decoder_options() const {
    DecoderOptions options = config.decoder_options();
    const std::string embedding = name_of("model.embed_tokens.weight");
    if (options.tied_head && weights.contains(head_name) && weights.contains(embedding)) {
      options.tied_head =
          weights.shape(head_name) == weights.shape(embedding) &&
          are_equal(stored(weights, head_name), stored(weights, embedding), DType::fp32);
    }
    try {
      if (const auto found = other_files.find("generation_config.json"); found != other_files.end())
        add_end_ids(read_fields(*found->second), options.end_ids);
    } catch (const Error& error) {  // only generation needs that file
      options.unknown_end = error.what();
    }
    return options;
  }

  bool has_adapter() const {
    std::error_code error;
    return exists(path / adapter_config_file, error);
  }

  /// That of its matrices.
  Stored stored_kind() const {
    return stored(weights, layer_prefix(0) + "self_attn.q_proj.weight").type.kind;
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
    require(
        exists(folder / config_file, error) || !exists(folder / adapter_config_file, error),
        folder.string(),
        ": it holds an adapter alone; load the model that it was made for, and then the adapter");
    return read_fields(InputFile(folder / config_file));
  }

  std::filesystem::path find_weights(const std::filesystem::path& folder) const {
    const std::string named = config.whole().text("transformers_weights", weights_file);
    if (named != weights_file && named != weights_index && !config.text().has("hyperexpert"))
      config.whole().refuse("transformers_weights", "only ", weights_file,
                            " and its shards are read");
    std::error_code error;
    for (const char* name : {weights_file, weights_index}) {
      if (exists(folder / name, error)) return folder / name;
    }
    for (const char* name : {weights_file, weights_index}) {
      if (is_symlink(folder / name, error)) return folder / name;  // opening it names the cause
    }
    fail(folder.string(), ": it has neither ", weights_file, " nor ", weights_index,
         ". If its weights are in another format, such as pytorch_model.bin, load it with "
         "transformers and call save_pretrained");
  }

  std::string find_prefix() const {
    for (const char* candidate : model_prefixes) {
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

  /// The card of one of our runs gives that run's figures, which other weights do not have.
  HX_COLD void open_other_files(const std::filesystem::path& folder) {
    ModelFiles files = model_files(folder);
    left_files = std::move(files.left);
    const bool has_record = std::count(left_files.begin(), left_files.end(), record_file) > 0;
    for (const std::filesystem::path& name : files.kept) {
      if (name == card_file &&
          (has_record || source_text(folder / name).find("\n- hyperexpert") != std::string::npos)) {
        left_files.insert(std::lower_bound(left_files.begin(), left_files.end(), name), name);
      } else if (name != config_file) {
        other_files[name] = std::make_shared<InputFile>(folder / name);
      }
    }
  }
};

}  // namespace hyperexpert::detail
