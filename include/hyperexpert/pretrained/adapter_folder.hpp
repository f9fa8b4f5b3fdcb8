#pragma once

// A model's adapters, as the folder that peft writes and reads.

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "hyperexpert/io/staged_folder.hpp"
#include "hyperexpert/models/lora.hpp"
#include "hyperexpert/pretrained/adapter_config.hpp"
#include "hyperexpert/pretrained/earlier_save.hpp"

namespace hyperexpert {

struct SaveAdapterOptions {
  /// Replace an adapter that no earlier save_adapter wrote, or put one beside a model's weights.
  bool overwrite = false;
};

namespace detail {

inline constexpr const char* adapter_weights_file = "adapter_model.safetensors";
inline constexpr const char* pickled_adapter_file = "adapter_model.bin";
inline constexpr const char* peft_prefix = "base_model.model.";

/// The weights of a save hold the fingerprint of its config.
HX_COLD bool holds_saved_adapter(const std::filesystem::path& folder) {
  try {
    const Metadata metadata = Safetensors(folder / adapter_weights_file).metadata();
    const Fingerprint config(adapter_config_file, InputFile(folder / adapter_config_file));
    return metadata.contains(saved_files_key) && metadata.at(saved_files_key) == config.text();
  } catch (const Error&) {  // missing or damaged, so not a save
    return false;
  }
}

HX_COLD void require_place_for_adapter(const std::filesystem::path& folder) {
  if (holds_saved_adapter(folder)) return;
  for (const char* name : {adapter_config_file, adapter_weights_file, pickled_adapter_file}) {
    std::error_code error;
    require(!exists(folder / name, error), folder.string(), ": it holds ", name,
            ", which no earlier save_adapter left there as it is now. Choose another folder, or "
            "pass {.overwrite = true}");
  }
  std::error_code error;
  require(!exists(folder / config_file, error), folder.string(),
          ": it holds a model, which would from now on load with the adapter. Choose another "
          "folder, or pass {.overwrite = true}");
}

HX_COLD void write_adapter(const std::filesystem::path& folder, const std::string& config,
                           const std::map<std::string, AnyTensor>& tensors, bool overwrite) {
  require(!folder.empty(), "save_adapter: the folder's name is empty");
  StagedFolder stage(folder);
  if (!overwrite) require_place_for_adapter(folder);
  SafetensorsWriter weights;
  weights.metadata[saved_files_key] = Fingerprint(adapter_config_file, config).text();
  for (const auto& [name, tensor] : tensors) {
    weights.add(name, refusing(Refused::nan_or_infinity, as_output(tensor),
                               concat("save_adapter: ", quote(name),
                                      " is not finite, so nothing was saved; if training has "
                                      "diverged, lower its learning rate")));
  }
  weights.write(stage.place(adapter_weights_file));
  write_file(stage.place(adapter_config_file), config);
  stage.commit({}, adapter_config_file);
}

/// The tensors that act on text, by their names from "layers." on. Those of a wrapper's other
/// models, such as its vision tower, change nothing there.
HX_COLD std::map<std::string, StoredTensor> adapter_tensors(const std::filesystem::path& folder,
                                                            const ModelFolder* origin) {
  std::error_code error;
  require(
      exists(folder / adapter_weights_file, error) || !exists(folder / pickled_adapter_file, error),
      folder.string(), ": its ", pickled_adapter_file,
      " is a pickle, which is not read; load it with peft, and call save_pretrained");
  const Safetensors file(folder / adapter_weights_file);
  std::map<std::string, StoredTensor> tensors;
  for (const std::string& whole : file.names()) {
    std::string name = unwrapped(whole);
    if (name.starts_with(peft_prefix)) name.erase(0, std::string_view(peft_prefix).size());
    const auto is_own = [&](const char* prefix) {
      return name.starts_with(concat(prefix, "layers."));
    };
    if (std::any_of(model_prefixes.begin(), model_prefixes.end(), is_own)) {
      name.erase(0, name.find("layers."));
    } else if (origin != nullptr && origin->config.is_wrapper() &&
               name.find("language_model.") == std::string::npos && !name.starts_with("lm_head.")) {
      continue;
    }
    require(tensors.emplace(name, stored(file, whole)).second, file.path(), ": two tensors are ",
            quote(name));
  }
  require(!tensors.empty(), file.path(), ": it holds no adapter of the language model");
  return tensors;
}

HX_COLD StoredTensor take_adapter_tensor(std::map<std::string, StoredTensor>& tensors,
                                         const std::string& name, const Shape& shape,
                                         const std::filesystem::path& folder) {
  const auto found = tensors.extract(name);
  require(!found.empty(), (folder / adapter_weights_file).string(), ": ", quote(name),
          " is missing");
  const StoredTensor& tensor = found.mapped();
  if (tensor.shape != shape) {
    tensor.file->refuse(tensor.label, " has shape ", tensor.shape,
                        ", but this model and the config's r need ", shape,
                        "; was the adapter made for another model?");
  }
  return tensor;
}

}  // namespace detail

/// Writes the model's adapters in fp32, as a folder that peft loads. Whatever stops it, the folder
/// holds the old adapter or the new. Its other files stay.
template <class B, class T>
void save_adapter(const std::filesystem::path& folder, const Decoder<B, T>& model,
                  const SaveAdapterOptions& options = {}) {
  require(has_lora(model),
          "save_adapter: the model has no adapters; after merge_lora, save it with "
          "hx::save_decoder");
  for_each_parameter(model, [](std::string_view name, const Parameter<B, T>& parameter) {
    require(parameter.frozen() || is_adapter(parameter), "save_adapter: ", name,
            " is trained too, and an adapter's folder would lose it; call hx::merge_lora and "
            "hx::save_decoder, or freeze it to save the adapters alone");
  });
  const detail::ModelFolder* origin = model.origin.get();
  const bool is_wrapper = origin != nullptr && origin->config.is_wrapper();
  std::map<std::string, detail::AnyTensor> tensors;
  std::vector<std::string> modules;
  std::set<std::string> kinds;
  std::set<std::string> bare_kinds;  // of which some matrix has no adapter, or another name
  detail::AdapterForm form;
  for (const auto& [layer, name, matrix] : detail::adaptable_matrices(model)) {
    const std::string own = detail::module_name(origin, layer, name);
    const std::string kind(name.substr(name.find('.') + 1));
    if (!matrix->adapter || !own.ends_with(name)) bare_kinds.insert(kind);
    if (!matrix->adapter) continue;
    kinds.insert(kind);
    form = matrix->adapter->form;
    modules.push_back((is_wrapper ? "model.language_model." : "model.") + own);
    const auto add = [&](const char* part, const Parameter<B, T>& weights) {
      tensors.emplace(
          detail::peft_prefix + modules.back() + part,
          Tensor<B, Wide<T>>(weights.shape(), detail::Adapter<B, T>::values_of(weights)));
    };
    add(".lora_A.weight", matrix->adapter->a);
    add(".lora_B.weight", matrix->adapter->b);
  }
  // To peft, a short name such as q_proj means every such module, in a vision tower too, and
  // down_proj the experts' as well.
  for (const auto& layer : model.layers) {
    if (layer.block() != nullptr && layer.block()->router)
      bare_kinds.insert({"gate_proj", "up_proj", "down_proj"});
  }
  const auto is_bare = [&](const std::string& kind) { return bare_kinds.contains(kind); };
  if (!is_wrapper && std::none_of(kinds.begin(), kinds.end(), is_bare))
    modules.assign(kinds.begin(), kinds.end());
  detail::write_adapter(folder, detail::adapter_config_text(form, origin, modules), tensors,
                        options.overwrite);
}

/// Gives the model the adapters in a folder of peft's or of `save_adapter`, in place of any that it
/// has, and freezes all else. What a Decoder does not implement is refused by name, and the model
/// then stays as it was. Make optimizers after this.
template <class B, class T>
void load_adapter(const std::filesystem::path& folder, Decoder<B, T>& model) {
  const detail::AdapterForm form =
      detail::read_adapter_config(folder / detail::adapter_config_file);
  auto tensors = detail::adapter_tensors(folder, model.origin.get());
  const auto all = detail::adaptable_matrices(model);
  std::vector<std::optional<detail::Adapter<B, T>>> adapters(all.size());
  Rng rng(0);  // for dropout's keys alone
  for (std::size_t i = 0; i < all.size(); ++i) {
    const std::string name = detail::module_name(model.origin.get(), all[i].layer, all[i].name);
    const std::string a = name + ".lora_A.weight";
    const std::string b = name + ".lora_B.weight";
    if (!tensors.contains(a) && !tensors.contains(b)) continue;
    const Shape& shape = all[i].matrix->weight.shape();
    const auto read = [&](const std::string& part, const Shape& sizes) {
      return detail::take_adapter_tensor(tensors, part, sizes, folder).template read<B, Wide<T>>();
    };
    adapters[i].emplace(form, read(a, {form.rank, shape[1]}), read(b, {shape[0], form.rank}), rng);
  }
  if (!tensors.empty()) {
    const detail::StoredTensor& left = tensors.begin()->second;
    left.file->refuse(left.label,
                      " is no adapter of a matrix of this model's attention or dense blocks");
  }
  set_frozen(model, true);
  for (std::size_t i = 0; i < all.size(); ++i) all[i].matrix->adapter = std::move(adapters[i]);
}

}  // namespace hyperexpert
