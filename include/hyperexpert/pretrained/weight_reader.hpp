#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/io/weights.hpp"
#include "hyperexpert/pretrained/model_folder.hpp"

namespace hyperexpert::detail {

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

  /// A tied pair may be stored under either name, or under both.
  HX_COLD const StoredTensor& take_embedding(const DecoderOptions& options) {
    const Shape shape{options.vocab_size, options.n_embd};
    const std::string name = folder_.name_of("model.embed_tokens.weight");
    if (!options.tied_head || !folder_.weights.contains(folder_.head_name))
      return take(name, shape);
    const StoredTensor& head = take(folder_.head_name, shape);
    if (folder_.weights.contains(name)) take(name, shape);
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

}  // namespace hyperexpert::detail
