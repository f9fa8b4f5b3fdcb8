#pragma once

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "hyperexpert/pretrained/load_decoder.hpp"
#include "hyperexpert/walk/layer_sizes.hpp"

namespace hyperexpert {
namespace detail {

/// glibc keeps freed blocks of up to 32 MiB, and a layer of routed experts consists of such blocks.
template <class Weights>
std::shared_ptr<const Weights> returned_to_the_system(Weights weights) {
  return {new Weights(std::move(weights)), [](const Weights* held) {
            delete held;
#ifdef __GLIBC__
            ::malloc_trim(0);
#endif
          }};
}

/// Every tensor that the config describes is there in its shape, and no other.
template <class B, class T>
void require_described(const ModelFolder& folder, const DecoderOptions& options) {
  WeightReader reader(folder);
  reader.check_sizes(options);
  reader.take(folder.name_of("model.norm.weight"), {options.n_embd});
  if (!options.tied_head) reader.take(folder.head_name, {options.vocab_size, options.n_embd});
  for (Index layer = 0; DecoderLayerOptions own : options.layers) {
    const std::string prefix = folder.layer_prefix(layer);
    own.attention.deviation = 0;
    Rng unused;
    for (const Slot& slot : StateDict(DecoderLayer<B, T>(own, unused)).slots)
      reader.take(prefix + slot.names.front(), slot.tensor.shape);
    if (described_block(folder, layer).json().empty()) {
      for (const StockTensor& entry : StockBlock(folder.config, layer, folder.expert_names).tensors)
        reader.take(prefix + entry.name, entry.shape);
    } else {
      reader.take_block(layer);
    }
    ++layer;
  }
  reader.require_all_taken();
}

}  // namespace detail

/// What `load_decoder(folder).options()` would be, for `read_ids`.
inline DecoderOptions read_decoder_options(const std::filesystem::path& folder) {
  return detail::ModelFolder(folder).decoder_options();
}

/// A model's weights, a part at a time. From a folder, each call reads its part anew, and the
/// memory is free again once the result is dropped.
template <class B, class T>
class LayerSource {
  using Part = std::shared_ptr<const DecoderLayer<B, T>>;

 public:
  /// Refuses what `load_decoder` would, from the files' headers alone.
  explicit LayerSource(const std::filesystem::path& folder)
      : LayerSource(std::make_shared<const detail::ModelFolder>(folder)) {
    detail::require_described<B, T>(*folder_, options_);
  }

  explicit LayerSource(std::shared_ptr<const detail::ModelFolder> folder)
      : folder_(std::move(folder)), options_(detail::options_in_type<T>(*folder_)) {}

  /// A model in memory, as it is at each call. It must outlive the source.
  explicit LayerSource(const Decoder<B, T>& model) : model_(&model), options_(model.options()) {}

  const DecoderOptions& options() const { return options_; }
  Index depth() const { return std::ssize(options_.layers); }

  /// Null for a model in memory.
  const std::shared_ptr<const detail::ModelFolder>& folder() const { return folder_; }

  void require_layer(const char* who, Index layer) const {
    require(layer >= 0 && layer < depth(), who, ": there is no layer ", layer,
            "; the model has layers 0 to ", depth() - 1);
  }

  /// A layer, with its block.
  Part layer(Index number) const { return read(number, detail::load_layer<B, T>); }

  /// A layer whose block may be missing.
  Part attention(Index number) const { return read(number, detail::load_attention<B, T>); }

  /// For `embed`, `finish` and `head`. Its layers may be missing.
  std::shared_ptr<const Decoder<B, T>> ends() const {
    if (model_ != nullptr) return {std::shared_ptr<void>(), model_};
    detail::WeightReader reader(*folder_);
    return detail::returned_to_the_system(detail::load_ends<B, T>(reader, *folder_, options_));
  }

 private:
  template <class Load>
  Part read(Index number, Load load) const {
    require_layer("LayerSource", number);
    if (model_ != nullptr) return {std::shared_ptr<void>(), model_->layers.data() + number};
    detail::WeightReader reader(*folder_);
    return detail::returned_to_the_system(
        load(reader, *folder_, options_, number, Weights::stored));
  }

  std::shared_ptr<const detail::ModelFolder> folder_;  // or
  const Decoder<B, T>* model_ = nullptr;
  DecoderOptions options_;
};

}  // namespace hyperexpert
