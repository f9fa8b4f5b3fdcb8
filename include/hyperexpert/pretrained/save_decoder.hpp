#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/weights.hpp"
#include "hyperexpert/models/decoder.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"
#include "hyperexpert/pretrained/model_folder.hpp"
#include "hyperexpert/pretrained/stock_block.hpp"

namespace hyperexpert {
namespace detail {

using AnyTensors = std::map<std::string, AnyTensor>;

/// What is in a block's place: a HyperBlock, which has a form, or else a GemmaHyperExpert.
struct SavedBlock {
  AnyTensors tensors;
  std::optional<BlockForm> form;
  GemmaHyperExpertOptions expert;
};

HX_COLD AnyTensors by_name(const StateDict& state) {
  AnyTensors tensors;
  for (const Slot& slot : state.slots) {
    for (const std::string& name : slot.names) tensors.emplace(name, slot.tensor);
  }
  return tensors;
}

/// The parts end to end, with no copy.
HX_COLD AnyTensor stacked(const StockTensor& stock, const AnyTensors& tensors) {
  std::vector<AnyTensor> parts;
  parts.reserve(stock.parts.size());
  for (const std::string& name : stock.parts) parts.push_back(tensors.at(name));
  const Index size = stock.part_shape.size();
  const Index bytes = stored_type(parts.front().dtype).bytes;
  return {parts.front().dtype, stock.shape, [=](void* to, Index first, Index count) {
            for (Index at = first; at < first + count;) {
              const Index run = std::min(size - at % size, first + count - at);
              parts[static_cast<std::size_t>(at / size)].read(
                  static_cast<char*>(to) + (at - first) * bytes, at % size, run);
              at += run;
            }
          }};
}

/// factor · tensor, in fp32.
HX_COLD AnyTensor times(const AnyTensor& tensor, double factor) {
  return {DType::fp32, tensor.shape, [=](void* to, Index first, Index count) {
            const StoredType& type = stored_type(tensor.dtype);
            const auto values = host_buffer(count * type.bytes);
            tensor.read(values.get(), first, count);
            convert_stored(DType::fp32, to, type.kind, values.get(), count);
            for (float& value : std::span(static_cast<float*>(to), static_cast<std::size_t>(count)))
              value = static_cast<float>(factor * value);
          }};
}

/// A file's tensor, read when it is written. Only fp16 changes its type, to fp32.
HX_COLD AnyTensor passed_on(StoredTensor tensor) {
  const DType dtype = tensor.type.kind <= Stored::i64 ? static_cast<DType>(tensor.type.kind)
                      : tensor.type.is_float()        ? DType::fp32
                                                      : DType::int64;
  const Shape shape = std::exchange(tensor.shape, {tensor.shape.size(), 1});
  return {dtype, shape,
          [=](void* to, Index first, Index count) { tensor.read_rows(dtype, first, count, to); }};
}

/// Puts a model's tensors under its folder's names, and makes the config describe them.
class FolderWriter {
 public:
  HX_COLD FolderWriter(const ModelFolder& origin, const AnyTensors& tensors,
                       std::vector<SavedBlock> blocks)
      : origin_(origin), blocks_(std::move(blocks)), whole_(origin.config.whole().json()) {
    for (const auto& [name, tensor] : tensors) {
      if (name.find(".block.") == std::string::npos) weights_.add(origin.name_of(name), tensor);
    }
    for (const std::string& name : origin.weights.names()) {
      if (origin.is_foreign(name)) weights_.add(name, passed_on(stored(origin.weights, name)));
    }
    set_dtype(tensors.at("model.norm.weight").dtype);
    adopt_even_widths();

    const ModelConfig config = current_config();
    Json described = Json::object();
    for (Index layer = 0; SavedBlock & block : blocks_) {
      if (const StockBlock stock(config, layer, origin.expert_names); fits(block, stock)) {
        add_stock(layer, block, stock);
      } else {
        described[std::to_string(layer)] =
            block.form ? add_block(layer, block) : add_expert(layer, block);
      }
      ++layer;
    }
    describe(described);
  }

  /// The config comes last, so a new folder that has one is whole.
  HX_COLD void write(const std::filesystem::path& folder) const {
    require(!folder.empty(), "save_decoder: the folder's name is empty");
    try {
      make_folder(folder);
      const std::vector<std::filesystem::path> outdated = outdated_files(folder);
      weights_.write(unlinked(folder / weights_file));
      for (const auto& [name, file] : origin_.other_files) {
        make_folder((folder / name).parent_path());
        write_file(unlinked(folder / name), file->text(0, file->size()));
      }
      write_file(unlinked(folder / "config.json"), whole_.dump(2) + '\n');
      for (const auto& path : outdated) std::filesystem::remove(path);
    } catch (const std::filesystem::filesystem_error& error) {
      fail("save_decoder: ", error.what());
    }
  }

 private:
  /// An earlier model's shards and records. Its tokenizer would be taken for this model's, and may
  /// be the only copy, so that is refused.
  HX_COLD std::vector<std::filesystem::path> outdated_files(
      const std::filesystem::path& folder) const {
    std::vector<std::filesystem::path> outdated;
    const bool has_model = exists(folder / "config.json");
    const bool has_record = exists(folder / "shrink.json");
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      const std::string name = entry.path().filename().string();
      const bool is_shard = name.starts_with("model-") && name.find("-of-") != std::string::npos &&
                            name.ends_with(".safetensors");
      const bool is_record = has_record && (name == "shrink.json" || name == "report.html");
      if (is_shard || is_record || name == weights_index) outdated.push_back(entry.path());
      for (const char* start : {"tokenizer", "chat_template", "generation_config",
                                "special_tokens_map", "added_tokens", "adapter_config"}) {
        require(!has_model || !name.starts_with(start) || entry.is_directory() ||
                    origin_.other_files.contains(name),
                folder.string(), ": it holds a model with a ", name,
                ", which this model lacks; remove that file, or choose another folder");
      }
    }
    return outdated;
  }

  static void make_folder(const std::filesystem::path& folder) {
    std::error_code error;
    std::filesystem::create_directories(folder, error);
    require(!error, folder.string(), ": cannot make this folder: ", error.message());
  }

  /// A folder in the hub's cache is made of links, and what they point to is not ours to replace.
  static std::filesystem::path unlinked(std::filesystem::path path) {
    if (is_symlink(path)) std::filesystem::remove(path);
    return path;
  }

  Json& text() { return origin_.config.is_wrapper() ? whole_["text_config"] : whole_; }
  ModelConfig current_config() const { return ModelConfig({whole_, "save_decoder: the config"}); }

  void set_dtype(DType dtype) {
    const char* name = dtype == DType::bf16   ? "bfloat16"
                       : dtype == DType::fp32 ? "float32"
                                              : "float64";
    if (!whole_.contains("torch_dtype")) whole_["dtype"] = name;
    for (Json* part : {&whole_, &text()}) {
      for (const char* key : {"dtype", "torch_dtype"}) {
        if (part->contains(key)) (*part)[key] = name;
      }
    }
  }

  /// Takes the first blocks' widths into the config, if every layer is then stock.
  HX_COLD void adopt_even_widths() {
    const Json before = whole_;
    const auto adopt = [&](const char* tensor, const char* key) {
      for (const SavedBlock& block : blocks_) {
        if (!block.tensors.contains(tensor)) continue;
        const Index width = block.tensors.at(tensor).shape[0];
        if (width != origin_.config.keys().whole(key, 0)) text()[key] = width;
        return;
      }
    };
    adopt("base.up.weight", "intermediate_size");
    adopt("experts.0.up.weight", origin_.config.expert_width_key());
    const ModelConfig config = current_config();
    for (Index layer = 0; const SavedBlock& block : blocks_) {
      if (!fits(block, StockBlock(config, layer++, origin_.expert_names))) whole_ = before;
    }
  }

  HX_COLD static bool fits(const SavedBlock& block, const StockBlock& stock) {
    if (!block.form) return false;
    BlockForm form = *block.form;
    form.router_norm_scale = stock.form.router_norm_scale;  // the weight can take up a difference
    std::size_t count = 0;
    for (const StockTensor& entry : stock.tensors) {
      for (const std::string& name : entry.parts) {
        if (!block.tensors.contains(name) || block.tensors.at(name).shape != entry.part_shape)
          return false;
        ++count;
      }
    }
    return form == stock.form && count == block.tensors.size();
  }

  HX_COLD static void set_router_norm_scale(SavedBlock& block, double scale) {
    const double factor = std::exchange(block.form->router_norm_scale, scale) / scale;
    if (factor == 1) return;
    const auto weight = block.tensors.find("router_norm.weight");
    require(
        weight != block.tensors.end() && block.form->norm_offset == 0,
        "save_decoder: a folder holds a router_norm_scale only in a router_norm with no offset");
    weight->second = times(weight->second, factor);
  }

  HX_COLD void add_stock(Index layer, SavedBlock& block, const StockBlock& stock) {
    set_router_norm_scale(block, stock.form.router_norm_scale);
    for (const StockTensor& entry : stock.tensors)
      weights_.add(origin_.layer_prefix(layer) + entry.name, stacked(entry, block.tensors));
  }

  // These two return the block's description.

  HX_COLD Json add_block(Index layer, SavedBlock& block) {
    set_router_norm_scale(block, 1);
    Json form = Json::parse(form_text(*block.form));
    form.erase("router_norm_scale");
    Json shapes = Json::object();
    for (const auto& [name, tensor] : block.tensors) {
      weights_.add(origin_.block_prefix(layer, origin_.config.family().block_home) + name, tensor);
      shapes[name] = std::vector(tensor.shape.begin(), tensor.shape.end());
    }
    return {{"form", form}, {"shapes", shapes}};
  }

  HX_COLD Json add_expert(Index layer, const SavedBlock& block) {
    const std::string prefix = origin_.block_prefix(layer, origin_.config.family().block_home);
    for (const auto& [name, tensor] : block.tensors)
      weights_.add(concat(prefix, "expert.", name), tensor);
    const GemmaHyperExpertOptions& own = block.expert;
    Json sizes{
        {"d", own.d}, {"c", own.c}, {"r", own.r}, {"b", own.b}, {"normalize", own.normalize}};
    if (own.form != GeneratorForm::reference) sizes["form"] = std::string(to_string(own.form));
    if (own.top_k > 0) sizes["top_k"] = own.top_k;
    return {{"expert", sizes}};
  }

  /// A stock class would fill the described blocks with random weights. It takes
  /// `transformers_weights` for the name of the weights' file, and stops with it as its message.
  HX_COLD void describe(const Json& blocks) {
    const JsonFields before = origin_.config.text().part("hyperexpert");
    for (Json* part : {&whole_, &text()}) part->erase("transformers_weights");
    if (blocks.empty()) {
      if (text().erase("hyperexpert") > 0) whole_.erase("auto_map");
      return;
    }
    Json entry{{"family", Json::object({{"like", origin_.config.family().model_type}})},
               {"teacher", nullptr}};
    entry.update(before.json());
    entry.update({{"format_version", folder_format_version}, {"blocks", blocks}});
    text()["hyperexpert"] = entry;
    std::string guard =
        "this model has blocks that hyperexpert replaced, and no stock class can hold it. Load it "
        "with hyperexpert.load_folder";
    if (before.has("blocks")) guard = origin_.config.whole().text("transformers_weights", guard);
    for (Json* part : {&whole_, &text()}) (*part)["transformers_weights"] = guard;
  }

  const ModelFolder& origin_;
  std::vector<SavedBlock> blocks_;
  Json whole_;
  SafetensorsWriter weights_;
};

}  // namespace detail

/// Writes a model that `load_decoder` made as a Hugging Face folder, in its own scalar type, with
/// the other files of the folder that it came from. Where one config describes all its blocks, that
/// is a stock checkpoint. Otherwise `load_decoder` and Python's `hyperexpert.load_folder` open it.
template <class B, class T>
void save_decoder(const std::filesystem::path& folder, const Decoder<B, T>& model) {
  require(
      model.origin != nullptr,
      "save_decoder: the model came from no folder, so it has no config; save it with hx::save");
  require(model.depth() == model.origin->config.depth(), "save_decoder: the model has ",
          model.depth(), " layers, but its config ", model.origin->config.depth());
  std::vector<detail::SavedBlock> blocks;
  for (const DecoderLayer<B, T>& layer : model.layers) {
    if (const auto* block = layer.block()) {
      blocks.push_back({detail::by_name(detail::StateDict(*block)), block->form, {}});
    } else if (const auto* expert = layer.template block<GemmaHyperExpert<B, T>>()) {
      blocks.push_back(
          {detail::by_name(detail::StateDict(*expert)), std::nullopt, expert->options()});
    } else {
      detail::fail("save_decoder: layer ", blocks.size(),
                   " holds a student that no folder can describe. Only a HyperBlock and a "
                   "GemmaHyperExpert have a form in Python; save any other with hx::save");
    }
  }
  detail::FolderWriter(*model.origin, detail::by_name(detail::StateDict(model)), std::move(blocks))
      .write(folder);
}

}  // namespace hyperexpert
