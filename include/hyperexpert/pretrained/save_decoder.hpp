#pragma once

#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "hyperexpert/models/lora.hpp"
#include "hyperexpert/pretrained/folder_writer.hpp"
#include "hyperexpert/pretrained/saved_tensors.hpp"
#include "hyperexpert/pretrained/shared_weights.hpp"

namespace hyperexpert {

struct SaveOptions {
  /// Replace a model that no earlier save_decoder wrote, and write among other files.
  bool overwrite = false;
  /// In the dtype of the folder that the model came from, fp16 included, and not the model's own.
  bool stored_dtype = false;
};

/// Writes a model that `load_decoder` made as a Hugging Face folder, with the `model_files` of the
/// folder that it came from. Where one config describes all its blocks, that is a stock checkpoint.
/// Otherwise `load_decoder` and Python's `hyperexpert.load_folder` open it. Whatever stops it, the
/// folder holds the old model or the new.
template <class B, class T>
SavedFolder save_decoder(const std::filesystem::path& folder, const Decoder<B, T>& model,
                         const SaveOptions& options = {}) {
  require(
      model.origin != nullptr,
      "save_decoder: the model came from no folder, so it has no config; save it with hx::save");
  require(!has_lora(model),
          "save_decoder: the model has adapters, which its folder would lose; call hx::merge_lora "
          "first, or save them with hx::save_adapter");
  const detail::ModelFolder& origin = *model.origin;
  require(model.depth() == origin.config.depth(), "save_decoder: the model has ", model.depth(),
          " layers, but its config ", origin.config.depth());
  std::vector<detail::SavedBlock> blocks;
  blocks.reserve(model.layers.size());
  for (const auto& layer : model.layers)
    blocks.push_back(detail::saved_block(layer, std::ssize(blocks)));

  const auto type = options.stored_dtype ? std::optional(origin.stored_kind()) : std::nullopt;
  detail::SavedConfig config(origin);
  config.set_dtype(type.value_or(detail::stored_type(dtype_of<T>).kind));
  config.set_tied(model.head().identity() == model.embed_tokens.weight.identity());
  detail::adopt_even_widths(config, blocks);

  const detail::StateDict state(model);
  detail::SavedTensors tensors(config, type);
  tensors.add_ends(detail::by_name(state));
  tensors.add_foreign();
  for (Index number = 0; const auto& layer : model.layers) {
    config.describe(number, tensors.add_layer(number, layer));
    ++number;
  }
  detail::note_shared_weights(state, tensors.file.metadata);
  return detail::FolderWriter(folder, origin, options.overwrite)
      .write(config.finished(), std::move(tensors.file));
}

}  // namespace hyperexpert
