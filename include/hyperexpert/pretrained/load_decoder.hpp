#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/load/block.hpp"
#include "hyperexpert/io/load/expert.hpp"
#include "hyperexpert/models/decoder.hpp"
#include "hyperexpert/pretrained/model_folder.hpp"
#include "hyperexpert/pretrained/stock_block.hpp"

namespace hyperexpert {
namespace detail {

/// Hands out a folder's tensors, and sees that each is as the config describes it.
class WeightReader {
 public:
  explicit WeightReader(const ModelFolder& folder) : folder_(folder) {}

  HX_COLD const StoredTensor& take(const std::string& name, const Shape& shape) {
    require(folder_.weights.contains(name), folder_.weights.path(), ": the tensor ", quote(name),
            " is missing, but the config describes it");
    const StoredTensor& tensor = stored(folder_.weights, name);
    if (!tensor.type.is_float()) {
      tensor.file->refuse(tensor.label, " has dtype ", tensor.type_name,
                          ", but a Decoder does not implement quantized weights");
    }
    if (tensor.shape != shape)
      tensor.file->refuse(tensor.label, " has shape ", tensor.shape, ", but the config describes ",
                          shape);
    taken_.insert(name);
    return tensor;
  }

  /// The tensors of a block that is not stock. Saving a Mixtral renames its `mlp`.
  HX_COLD Safetensors take_block(Index layer) {
    const std::vector<std::string> names = folder_.weights.names();
    for (const std::string_view home :
         {folder_.config.family().block_home, std::string_view("block_sparse_moe")}) {
      const std::string prefix = folder_.block_prefix(layer, home);
      const std::size_t before = taken_.size();
      for (const std::string& name : names) {
        if (name.starts_with(prefix)) taken_.insert(name);
      }
      if (taken_.size() > before) return folder_.weights.under(prefix);
    }
    fail(folder_.weights.path(), ": the config describes a block in layer ", layer,
         ", but its tensors are missing");
  }

  /// A tied pair may be stored under either name, or under both if they are equal.
  HX_COLD const StoredTensor& take_embedding(const DecoderOptions& options) {
    const Shape shape{options.vocab_size, options.n_embd};
    const std::string name = folder_.name_of("model.embed_tokens.weight");
    if (!options.tied_head || !folder_.weights.contains(folder_.head_name))
      return take(name, shape);
    const StoredTensor& head = take(folder_.head_name, shape);
    if (folder_.weights.contains(name)) require_equal(head, take(name, shape), DType::fp32);
    return head;
  }

  HX_COLD void require_all_taken() const {
    std::vector<std::string> left;
    for (const std::string& name : folder_.weights.names()) {
      if (!taken_.contains(name) && !folder_.is_foreign(name) &&
          !name.ends_with("rotary_emb.inv_freq"))
        left.push_back(name);
    }
    require(left.empty(), folder_.weights.path(),
            ": the model that the config describes has no use for ", list_names(left));
  }

  /// Before anything is allocated at the config's sizes. Returns the number of weights.
  HX_COLD double check_sizes(const DecoderOptions& options) {
    take_embedding(options);
    for (Index layer = 0; const DecoderLayerOptions& own : options.layers) {
      take(folder_.layer_prefix(layer++) + "self_attn.q_proj.weight",
           {own.attention.n_head * own.attention.rope.head_dim, options.n_embd});
    }
    double count = 0;
    for (const std::string& name : folder_.weights.names())
      count +=
          folder_.is_foreign(name) ? 0 : static_cast<double>(folder_.weights.shape(name).size());
    return count;
  }

 private:
  const ModelFolder& folder_;
  std::set<std::string> taken_;
};

/// Each part gets memory of its own, so that writing one does not count as writing the others.
template <class B, class T>
HyperBlock<B, T> read_stock_block(WeightReader& reader, const ModelFolder& folder, Index layer) {
  const StockBlock stock(folder.config, layer, folder.expert_names);
  NamedTensors<B, T> tensors;
  for (const StockTensor& entry : stock.tensors) {
    StoredTensor part = reader.take(folder.layer_prefix(layer) + entry.name, entry.shape);
    part.shape = entry.part_shape;
    for (const std::string& name : entry.parts) {
      tensors[name] = part.read<B, T>();
      part.offset += part.shape.size() * part.type.bytes;
    }
  }
  return {stock.form, std::move(tensors)};
}

/// A lost tensor might leave a smaller block that is still valid.
HX_COLD void require_described_shapes(const Safetensors& file, const JsonFields& shapes) {
  for (const std::string& name : file.names()) {
    const Shape& shape = file.shape(name);
    if (shapes.list(name) != Json(std::vector(shape.begin(), shape.end())))
      shapes.refuse(name, "the weights have a tensor of that name with shape ", shape);
  }
  for (const std::string& name : shapes.keys()) {
    if (!file.contains(name)) shapes.refuse(name, "the weights have no such tensor");
  }
}

template <class B, class T>
void load_layer_block(Decoder<B, T>& model, WeightReader& reader, const ModelFolder& folder,
                      Index layer) {
  const JsonFields described =
      folder.config.text().part("hyperexpert").part("blocks").part(std::to_string(layer));
  if (described.json().empty()) {
    model.splice(layer, read_stock_block<B, T>(reader, folder, layer)).train_norms();
  } else if (described.has("expert")) {
    const Safetensors file = reader.take_block(layer).under("expert");
    Rng unused;
    GemmaHyperExpert<B, T> expert(expert_options(file), unused);
    load_weights(file, StateDict(expert));
    model.splice(layer, std::move(expert));
  } else {
    const Safetensors file = reader.take_block(layer);
    require_described_shapes(file, described.part("shapes"));
    model.splice(layer, read_block<B, T>(file, read_form(described.part("form")))).train_norms();
  }
}

}  // namespace detail

/// The language model in a Hugging Face folder, stock or shrunk, from any float dtype. What a
/// Decoder does not implement is refused by name.
template <class B, class T>
Decoder<B, T> load_decoder(const std::filesystem::path& path) {
  const auto folder = std::make_shared<const detail::ModelFolder>(path);
  DecoderOptions options = folder->config.decoder_options();
  if (folder->config.family().is_gemma)  // as transformers rounds it
    options.embedding_multiplier = widen(static_cast<T>(options.embedding_multiplier));
  detail::WeightReader reader(*folder);
  detail::require_memory<B>(path.string().c_str(), reader.check_sizes(options) * sizeof(T));

  Decoder<B, T> model(options);
  model.origin = folder;
  for (const detail::Slot& slot : detail::StateDict(model).slots) {
    const std::string& name = slot.names.front();
    detail::fill(slot, name == "model.embed_tokens.weight"
                           ? &reader.take_embedding(options)
                           : &reader.take(folder->name_of(name), slot.tensor.shape));
  }
  for (Index layer = 0; layer < model.depth(); ++layer)
    detail::load_layer_block(model, reader, *folder, layer);
  reader.require_all_taken();
  if constexpr (requires { B::settle(nullptr, 0); }) {
    for_each_parameter(model, [](std::string_view /*name*/, const auto& parameter) {
      B::settle(parameter.value().data(), parameter.value().bytes());
    });
  }
  return model;
}

/// Whether the folder's weights are stored in bfloat16, for a program that follows its checkpoint.
inline bool is_stored_in_bfloat16(const std::filesystem::path& path) {
  const detail::ModelFolder folder(path);
  return folder.weights.dtype(folder.layer_prefix(0) + "input_layernorm.weight") == "BF16";
}

}  // namespace hyperexpert
