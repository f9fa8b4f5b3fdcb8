#pragma once

// What a folder's headers say of a layer, before any of its weights is read.

#include <map>
#include <set>
#include <string>
#include <vector>

#include "hyperexpert/pretrained/stock_block.hpp"
#include "hyperexpert/pretrained/weight_reader.hpp"

namespace hyperexpert::detail {

/// The config's entry for a block that is not stock, and otherwise an empty one.
inline JsonFields described_block(const ModelFolder& folder, Index layer) {
  return folder.config.text().part("hyperexpert").part("blocks").part(std::to_string(layer));
}

/// Under a HyperBlock's names, or an expert's.
HX_COLD std::map<std::string, Shape> block_shapes(const ModelFolder& folder, Index layer) {
  std::map<std::string, Shape> shapes;
  if (described_block(folder, layer).json().empty()) {
    for (const StockTensor& entry : StockBlock(folder.config, layer, folder.expert_names).tensors) {
      for (const std::string& name : entry.parts) shapes[name] = entry.part_shape;
    }
  } else {
    const Safetensors file = WeightReader(folder).take_block(layer);
    for (const std::string& name : file.names()) shapes[name] = file.shape(name);
  }
  return shapes;
}

/// The full names of a layer's tensors that are not its block's.
HX_COLD std::vector<std::string> names_beside_block(const ModelFolder& folder, Index layer) {
  const std::string prefix = folder.layer_prefix(layer);
  std::set<std::string> stock;
  for (const StockTensor& entry : StockBlock(folder.config, layer, folder.expert_names).tensors)
    stock.insert(prefix + entry.name);
  std::vector<std::string> names = folder.weights.names();
  std::erase_if(names, [&](const std::string& name) {
    return !name.starts_with(prefix) || stock.contains(name) ||
           name.starts_with(concat(prefix, folder.config.family().block_home, '.')) ||
           name.starts_with(prefix + "block_sparse_moe.");
  });
  return names;
}

/// Of a whole folder.
struct ModelSizes {
  Index parameters = 0;
  double bytes = 0;

  HX_COLD ModelSizes(const ModelFolder& folder, const DecoderOptions& options) {
    for (const std::string& name : folder.weights.names()) {
      const StoredTensor& tensor = stored(folder.weights, name);
      const bool is_copy = options.tied_head && name == folder.head_name &&
                           folder.weights.contains(folder.name_of("model.embed_tokens.weight"));
      parameters += is_copy ? 0 : tensor.shape.size();
      bytes += static_cast<double>(tensor.shape.size() * tensor.type.bytes);
    }
  }
};

/// In values, and in a token's multiply-adds.
struct LayerSizes {
  Index parameters = 0;
  Index block_parameters = 0;
  Index routes = 0;  // the experts that a token goes to
  double attention_work = 0;
  double block_work = 0;
  std::vector<Index> widths{};  // of the base, and then of each routed expert; none for an expert

  HX_COLD LayerSizes(const ModelFolder& folder, const DecoderOptions& options, Index layer,
                     Index time) {
    const Safetensors own = folder.weights.under(folder.layer_prefix(layer));
    for (const std::string& name : own.names()) parameters += own.shape(name).size();
    const std::map<std::string, Shape> shapes = block_shapes(folder, layer);
    const auto rows = [&](const std::string& name) {
      return shapes.contains(name) ? shapes.at(name)[0] : 0;
    };
    const Index experts = rows("router.weight");
    routes = experts > 0 ? folder.config.block_form(layer).top_k : 0;
    const auto top_k = static_cast<double>(routes);
    for (const auto& [name, shape] : shapes) {
      block_parameters += shape.size();
      const double share = name.starts_with("experts.") ? top_k / static_cast<double>(experts) : 1;
      block_work += share * static_cast<double>(shape.size());
    }
    const auto& heads = options.layers[static_cast<std::size_t>(layer)].attention;
    attention_work = static_cast<double>(parameters - block_parameters +
                                         time * heads.n_head * heads.rope.head_dim);
    if (described_block(folder, layer).has("expert")) return;
    widths.push_back(rows("base.up.weight"));
    for (Index e = 0; e < experts; ++e) widths.push_back(rows(concat("experts.", e, ".up.weight")));
  }
};

}  // namespace hyperexpert::detail
