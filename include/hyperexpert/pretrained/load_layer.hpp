#pragma once

// One layer of a model's folder, read alone.

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "hyperexpert/io/load/block.hpp"
#include "hyperexpert/io/load/expert.hpp"
#include "hyperexpert/models/decoder_options.hpp"
#include "hyperexpert/pretrained/stock_block.hpp"
#include "hyperexpert/pretrained/weight_reader.hpp"

namespace hyperexpert::detail {

/// Each part gets memory of its own, so that writing one does not count as writing the others.
template <class B, class T>
HyperBlock<B, T> read_stock_block(WeightReader& reader, const ModelFolder& folder, Index layer,
                                  Weights weights) {
  const StockBlock stock(folder.config, layer, folder.expert_names);
  StoredTensors sources;
  for (const StockTensor& entry : stock.tensors) {
    StoredTensor part = reader.take(folder.layer_prefix(layer) + entry.name, entry.shape);
    part.shape = entry.part_shape;
    for (const std::string& name : entry.parts) {
      sources.emplace(name, part);
      part.offset += part.shape.size() * part.type.bytes;
    }
  }
  return block_from<B, T>(sources, stock.form, weights);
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
void fill_block(DecoderLayer<B, T>& own, WeightReader& reader, const ModelFolder& folder,
                Index layer, Weights weights = Weights::stored) {
  const JsonFields described =
      folder.config.text().part("hyperexpert").part("blocks").part(std::to_string(layer));
  if (described.json().empty()) {
    own.splice(read_stock_block<B, T>(reader, folder, layer, weights)).train_norms();
  } else if (described.has("expert")) {
    const Safetensors file = reader.take_block(layer).under("expert");
    GemmaHyperExpert<B, T> expert(expert_options(file), FirstWeights{});
    const std::vector<const StoredTensor*> sources = match(file, StateDict(expert).slots, true);
    fill_module<B, T>(expert, weights,
                      [&](const Slot& /*slot*/, std::size_t i) { return sources[i]; });
    own.splice(std::move(expert));
  } else {
    const Safetensors file = reader.take_block(layer);
    require_described_shapes(file, described.part("shapes"));
    own.splice(read_block<B, T>(file, read_form(described.part("form")), weights)).train_norms();
  }
}

/// Tells a back end that cares that these weights will seldom change.
template <class B, class M>
void settle_weights([[maybe_unused]] const M& module) {
  if constexpr (requires { B::settle(nullptr, 0); }) {
    for_each_parameter(module, [](std::string_view /*name*/, const auto& parameter) {
      if (const auto& matrix = int8_matrix(parameter)) {
        B::settle(matrix->pointer().values, matrix->bytes());
      } else {
        B::settle(parameter.value().data(), parameter.value().bytes());
      }
    });
  }
}

/// Layer number `layer`, with no block: its Y is its X.
template <class B, class T>
DecoderLayer<B, T> load_attention(WeightReader& reader, const ModelFolder& folder,
                                  const DecoderOptions& options, Index layer,
                                  Weights weights = Weights::stored) {
  DecoderLayerOptions own = options.layers[static_cast<std::size_t>(layer)];
  own.attention.deviation = 0;
  Rng rng(static_cast<std::uint64_t>(layer));  // for dropout's keys alone
  DecoderLayer<B, T> loaded(own, rng);
  fill_module<B, T>(loaded, weights, [&](const Slot& slot, std::size_t /*i*/) {
    return &reader.take(folder.layer_prefix(layer) + slot.names.front(), slot.tensor.shape);
  });
  return loaded;
}

/// Layer number `layer`, with its block.
template <class B, class T>
DecoderLayer<B, T> load_layer(WeightReader& reader, const ModelFolder& folder,
                              const DecoderOptions& options, Index layer,
                              Weights weights = Weights::stored) {
  DecoderLayer<B, T> loaded = load_attention<B, T>(reader, folder, options, layer, weights);
  fill_block(loaded, reader, folder, layer, weights);
  settle_weights<B>(loaded);
  return loaded;
}

}  // namespace hyperexpert::detail
