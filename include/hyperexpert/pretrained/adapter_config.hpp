#pragma once

// peft's adapter_config.json, and its names for a model's matrices.

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/nn/adapter.hpp"
#include "hyperexpert/pretrained/model_folder.hpp"

namespace hyperexpert::detail {

/// These change no number, or only say which tensors the file has.
inline constexpr std::array<std::string_view, 16> descriptive_adapter_keys{
    "auto_mapping",      "base_model_name_or_path",
    "revision",          "inference_mode",
    "peft_version",      "target_modules",
    "exclude_modules",   "layers_to_transform",
    "layers_pattern",    "megatron_core",
    "qalora_group_size", "eva_config",
    "runtime_config",    "r",
    "lora_alpha",        "lora_dropout"};

/// Whether a Decoder computes what peft does with this setting. Any that it does not know must be
/// off. Other ways to start, such as PiSSA, change the model's own weights.
HX_COLD bool is_implemented(const std::string& key, const Json& value) {
  if (std::count(descriptive_adapter_keys.begin(), descriptive_adapter_keys.end(), key) > 0)
    return true;
  if (key == "peft_type") return value == "LORA";
  if (value.is_null() || key == "use_rslora") return true;
  if (key == "task_type") return value == "CAUSAL_LM";
  if (key == "bias") return value == "none";
  if (key == "init_lora_weights")
    return value.is_boolean() || value == "gaussian" || value == "eva" || value == "orthogonal";
  return value == false || value.empty();
}

HX_COLD AdapterForm read_adapter_config(const std::filesystem::path& path) {
  const JsonFields config = read_fields(InputFile(path));
  if (config.text("peft_type") != "LORA") config.refuse("peft_type", "only LORA is implemented");
  for (const std::string& key : config.keys()) {
    if (!is_implemented(key, config.json()[key]))
      config.refuse(key,
                    "a Decoder does not implement that; merge the adapter with peft's "
                    "merge_and_unload, and load the merged model");
  }
  const AdapterForm form{config.size("r", 8), config.real("lora_alpha", 8),
                         config.real("lora_dropout", 0), config.flag("use_rslora")};
  if (form.dropout < 0 || form.dropout > 1) config.refuse("lora_dropout", "it must be from 0 to 1");
  return form;
}

/// The hub's name for a model in its cache, and otherwise the folder.
HX_COLD std::string base_model_name(const ModelFolder& origin) {
  constexpr std::string_view cached = "models--";
  const std::filesystem::path folder = (origin.path / "").lexically_normal().parent_path();
  std::string name = folder.parent_path().parent_path().filename().string();
  if (folder.parent_path().filename() != "snapshots" || !name.starts_with(cached))
    return folder.string();
  name.erase(0, cached.size());
  if (const auto at = name.find("--"); at != std::string::npos) name.replace(at, 2, "/");
  return name;
}

HX_COLD std::string adapter_config_text(const AdapterForm& form, const ModelFolder* origin,
                                        const std::vector<std::string>& targets) {
  const Json config{{"peft_type", "LORA"},
                    {"task_type", "CAUSAL_LM"},
                    {"base_model_name_or_path", origin ? Json(base_model_name(*origin)) : Json()},
                    {"r", form.rank},
                    {"lora_alpha", form.alpha},
                    {"lora_dropout", form.dropout},
                    {"use_rslora", form.rank_stabilized},
                    {"bias", "none"},
                    {"inference_mode", true},
                    {"target_modules", targets}};
  return config.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

/// A matrix's name in transformers' model, from "layers." on. A block that is not stock has its
/// dense MLP under `base`.
HX_COLD std::string module_name(const ModelFolder* origin, Index layer, std::string_view name) {
  constexpr std::string_view mlp = "mlp.";
  if (origin == nullptr || !name.starts_with(mlp) ||
      !origin->config.text().part("hyperexpert").part("blocks").has(std::to_string(layer)))
    return concat("layers.", layer, '.', name);
  const std::string block = origin->block_prefix(layer, origin->config.family().block_home);
  return concat(block.substr(origin->prefix.size()), "base.", name.substr(mlp.size()));
}

}  // namespace hyperexpert::detail
