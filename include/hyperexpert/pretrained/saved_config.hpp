#pragma once

#include <string>

#include "hyperexpert/pretrained/model_folder.hpp"

namespace hyperexpert::detail {

/// The config of the folder that a model came from, with only what has changed.
class SavedConfig {
 public:
  explicit SavedConfig(const ModelFolder& origin)
      : origin_(&origin), whole_(origin.config.whole().json()) {}

  const ModelFolder& origin() const { return *origin_; }
  ModelConfig current() const { return ModelConfig({whole_, "save_decoder: the config"}); }

  HX_COLD void set_dtype(Stored kind) {
    const char* name = kind == Stored::bf16  ? "bfloat16"
                       : kind == Stored::f16 ? "float16"
                       : kind == Stored::f32 ? "float32"
                                             : "float64";
    if (!whole_.contains("torch_dtype")) whole_["dtype"] = name;
    for (Json* part : {&whole_, &text(whole_)}) {
      for (const char* key : {"dtype", "torch_dtype"}) {
        if (part->contains(key)) (*part)[key] = name;
      }
    }
  }

  HX_COLD void set_tied(bool tied) {
    if (current().ties_head() == tied) return;
    for (Json* part : {&whole_, &text(whole_)}) (*part)["tie_word_embeddings"] = tied;
  }

  /// Of the stock blocks' MLPs.
  void set_dense_width(Index width) { set_width("intermediate_size", width); }
  void set_expert_width(Index width) { set_width(origin_->config.expert_width_key(), width); }

  /// What is in a layer's block's place. Null is a stock block.
  void describe(Index layer, const Json& block) {
    blocks_.erase(std::to_string(layer));
    if (!block.is_null()) blocks_[std::to_string(layer)] = block;
  }

  /// A stock class would fill the described blocks with random weights. It takes
  /// `transformers_weights` for the name of the weights' file, and stops with it as its message.
  HX_COLD Json finished() const {
    Json whole = whole_;
    const JsonFields before = origin_->config.text().part("hyperexpert");
    for (Json* part : {&whole, &text(whole)}) part->erase("transformers_weights");
    if (blocks_.empty()) {
      if (text(whole).erase("hyperexpert") > 0) whole.erase("auto_map");
      return whole;
    }
    Json entry{{"family", Json::object({{"like", origin_->config.family().model_type}})},
               {"teacher", nullptr}};
    entry.update(before.json());
    entry.update({{"format_version", folder_format_version}, {"blocks", blocks_}});
    text(whole)["hyperexpert"] = entry;
    std::string guard =
        "this model has blocks that hyperexpert replaced, and no stock class can hold it. Load it "
        "with hyperexpert.load_folder";
    if (before.has("blocks")) guard = origin_->config.whole().text("transformers_weights", guard);
    for (Json* part : {&whole, &text(whole)}) (*part)["transformers_weights"] = guard;
    return whole;
  }

 private:
  Json& text(Json& whole) const {
    return origin_->config.is_wrapper() ? whole["text_config"] : whole;
  }

  void set_width(const char* key, Index width) {
    if (width != current().keys().whole(key, 0)) text(whole_)[key] = width;
  }

  const ModelFolder* origin_;
  Json whole_;
  Json blocks_ = Json::object();
};

}  // namespace hyperexpert::detail
