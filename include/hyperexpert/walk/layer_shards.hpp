#pragma once

// A model's folder that is written a layer at a time. Each layer has a shard, which says itself
// what is in its block's place, and how well that did.

#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/pretrained/folder_writer.hpp"
#include "hyperexpert/pretrained/saved_tensors.hpp"
#include "hyperexpert/walk/layer_sizes.hpp"
#include "hyperexpert/walk/model_result.hpp"

namespace hyperexpert::detail {

/// New blocks are stored in the teacher's type, and all else byte for byte.
class LayerShards {
  using Path = std::filesystem::path;

 public:
  LayerShards(std::shared_ptr<const ModelFolder> teacher, Path out)
      : teacher_(std::move(teacher)), out_(std::move(out)) {}

  bool has(Index layer) const { return exists(file(layer)); }

  HX_COLD double written_bytes() const {
    double bytes = 0;
    for (Index layer = ends; layer < teacher_->config.depth(); ++layer)
      bytes += has(layer) ? static_cast<double>(file_size(file(layer))) : 0;
    return bytes;
  }

  /// With `sets_widths`, the config takes the block's widths, which all other layers must share.
  HX_COLD void write(Index layer, SavedBlock block, const LayerResult& result,
                     bool sets_widths) const {
    SavedConfig config(*teacher_);
    Record note{{"result", result}};
    for (const char* name : {"base.up.weight", "experts.0.up.weight"}) {
      if (sets_widths && block.tensors.contains(name)) note[name] = block.tensors.at(name).shape[0];
    }
    take_widths(config, note);
    SavedTensors tensors(config, stored_kind(*teacher_, !block.form));
    for (const std::string& name : names_beside_block(*teacher_, layer))
      tensors.file.add(name, passed_on(stored(teacher_->weights, name)));
    note["block"] = tensors.add_block(layer, std::move(block));
    tensors.file.metadata[note_key] = note.dump();
    tensors.file.write(file(layer));
  }

  LayerResult result(Index layer) const { return note_of(layer).at("result"); }

  /// A folder from which this one layer can be loaded.
  HX_COLD std::shared_ptr<const ModelFolder> open(Index layer) const {
    SavedConfig config(*teacher_);
    describe(config, layer);
    const auto folder = std::make_shared<ModelFolder>(*teacher_);
    folder->config = ModelConfig({config.finished(), file(layer).string()});
    folder->weights = Safetensors(file(layer));
    return folder;
  }

  /// Writes the teacher's other layers and its ends, and then, in one step, its other files, these
  /// texts, the index and the config.
  HX_COLD SavedFolder finish(const std::set<Index>& replaced, const Metadata& texts,
                             const Json& more_config, const std::function<void()>& tick) const {
    SavedConfig config(*teacher_);
    config.set_tied(teacher_->decoder_options().tied_head);
    std::vector<Path> files;
    for (Index layer = ends; layer < teacher_->config.depth(); ++layer) {
      files.push_back(file(layer));
      SavedTensors tensors(config);
      if (replaced.contains(layer)) {
        describe(config, layer);
      } else if (layer == ends) {
        tensors.add_stored_ends();
      } else {
        config.describe(layer, tensors.add_stored_layer(layer));
      }
      if (!has(layer)) tensors.file.write(file(layer));
      tick();
    }
    Json whole = config.finished();
    whole.update(more_config);
    FolderWriter writer(out_, *teacher_, true);
    for (const auto& [name, text] : texts) writer.add_text(name, text);
    return writer.write(whole, files);
  }

 private:
  static constexpr Index ends = -1;  // the embedding, the head, and a wrapper's other models
  static constexpr const char* note_key = "hyperexpert_layer";

  /// An expert's weights have the channels' scales folded in, for which fp16 lacks the range.
  static Stored stored_kind(const ModelFolder& teacher, bool is_expert) {
    return is_expert && teacher.stored_kind() == Stored::f16 ? Stored::bf16 : teacher.stored_kind();
  }

  static void take_widths(SavedConfig& config, const Record& note) {
    if (note.contains("base.up.weight")) config.set_dense_width(note["base.up.weight"]);
    if (note.contains("experts.0.up.weight")) config.set_expert_width(note["experts.0.up.weight"]);
  }

  Path file(Index layer) const {
    return out_ / shard_name(static_cast<std::size_t>(layer + 2),
                             static_cast<std::size_t>(teacher_->config.depth() + 1));
  }

  HX_COLD Record note_of(Index layer) const {
    const Safetensors shard(file(layer));
    require(shard.metadata().contains(note_key), shard.path(),
            ": this run did not write it; remove it, and the layer is fitted again");
    return Record::parse(shard.metadata().at(note_key));
  }

  void describe(SavedConfig& config, Index layer) const {
    const Record note = note_of(layer);
    take_widths(config, note);
    config.describe(layer, Json::parse(note.at("block").dump()));
  }

  std::shared_ptr<const ModelFolder> teacher_;
  Path out_;
};

}  // namespace hyperexpert::detail
