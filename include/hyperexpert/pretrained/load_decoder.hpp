#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "hyperexpert/models/decoder.hpp"
#include "hyperexpert/pretrained/adapter_folder.hpp"
#include "hyperexpert/pretrained/load_layer.hpp"
#include "hyperexpert/pretrained/shared_weights.hpp"

namespace hyperexpert {

struct LoadOptions {
  Weights weights = Weights::stored;
};

namespace detail {

template <class T>
DecoderOptions options_in_type(const ModelFolder& folder) {
  DecoderOptions options = folder.decoder_options();
  if (folder.config.family().is_gemma)  // as transformers rounds it
    options.embedding_multiplier = widen(static_cast<T>(options.embedding_multiplier));
  return options;
}

/// The embedding, the last norm and the head: a Decoder with no layers yet.
template <class B, class T>
Decoder<B, T> load_ends(WeightReader& reader, const ModelFolder& folder,
                        const DecoderOptions& options, Weights weights = Weights::stored) {
  Decoder<B, T> ends(options);
  fill_module<B, T>(ends, weights, [&](const Slot& slot, std::size_t /*i*/) {
    const std::string& name = slot.names.front();
    return name == "model.embed_tokens.weight"
               ? &reader.take_embedding(options)
               : &reader.take(folder.name_of(name), slot.tensor.shape);
  });
  settle_weights<B>(ends);
  return ends;
}

}  // namespace detail

/// The language model in a Hugging Face folder, stock or shrunk, from any float dtype. What a
/// Decoder does not implement is refused by name. An adapter that lies beside the weights is loaded
/// too.
template <class B, class T>
Decoder<B, T> load_decoder(const std::filesystem::path& path, const LoadOptions& load = {}) {
  const auto folder =
      std::make_shared<const detail::ModelFolder>(path, detail::Adapters::loaded_by_caller);
  const DecoderOptions options = detail::options_in_type<T>(*folder);
  detail::WeightReader reader(*folder);
  const double bytes_each = load.weights == Weights::int8 ? 8.5 / 8 : sizeof(T);
  detail::require_memory<B>(path.string().c_str(), reader.check_sizes(options) * bytes_each);

  Decoder<B, T> model = detail::load_ends<B, T>(reader, *folder, options, load.weights);
  model.origin = folder;
  for (Index layer = 0; layer < std::ssize(options.layers); ++layer)
    model.layers.push_back(detail::load_layer<B, T>(reader, *folder, options, layer, load.weights));
  reader.require_all_taken();
  detail::share_weights(model, folder->weights.metadata());
  if (folder->has_adapter()) load_adapter(path, model);
  return model;
}

/// Whether the folder's weights are stored in bfloat16, for a program that follows its checkpoint.
inline bool is_stored_in_bfloat16(const std::filesystem::path& path) {
  const detail::ModelFolder folder(path, detail::Adapters::loaded_by_caller);
  return folder.weights.dtype(folder.layer_prefix(0) + "input_layernorm.weight") == "BF16";
}

}  // namespace hyperexpert
