// Records the inputs X and outputs Y of a MicroDeepSeek's MoE blocks, as caches for distill.

#include <algorithm>
#include <filesystem>
#include <set>
#include <string>

#include "common/model_folder.hpp"
#include "common/progress.hpp"

namespace {

namespace fs = std::filesystem;

struct Settings {
  std::string model;
  std::string text;
  std::string out;
  hx::Index tokens = 200'000;
  std::set<hx::Index> layers;
};

fs::path layer_folder(const Settings& settings, hx::Index layer) {
  return fs::path(settings.out) / ("layer_" + std::to_string(layer));
}

/// Refuses, before any work, what would fail halfway or mix two caches. What an interrupted capture
/// left of these layers goes.
void prepare(const Settings& settings, hx::Index n_layer, hx::Index bytes_per_layer) {
  for (const hx::Index layer : settings.layers) {
    const fs::path folder = layer_folder(settings, layer);
    hx::require(layer >= 0 && layer < n_layer, "--layers: there is no layer ", layer,
                "; the model has layers 0 to ", n_layer - 1);
    hx::require(!exists(folder) || is_empty(folder) || hx::unfinished_by(folder) == "capture",
                folder.string(), " already holds a cache: remove it, or choose another --out");
  }
  for (const hx::Index layer : settings.layers) {
    if (hx::unfinished_by(layer_folder(settings, layer)) != "capture") continue;
    for (const auto& entry : fs::directory_iterator(layer_folder(settings, layer))) {
      if (entry.path().filename().string().starts_with("shard_")) remove(entry.path());
    }
  }
  const std::uintmax_t bytes = settings.layers.size() * bytes_per_layer;
  hx::require(bytes <= fs::space(settings.out).available, settings.out, ": the caches need ", bytes,
              " bytes, but the disk has room for ", fs::space(settings.out).available);
  for (const hx::Index layer : settings.layers)
    hx::mark_unfinished(layer_folder(settings, layer), "capture");
}

template <class B, class T>
void capture(Settings settings) {
  const auto model = example::load_teacher<B, T>(settings.model);
  const hx::Index length = model.options().block_size;
  const hx::Index width = model.options().n_embd;
  const example::Text text(settings.text, length);
  if (settings.layers.empty()) {
    for (hx::Index layer = 0; layer < model.options().n_layer; ++layer)
      settings.layers.insert(layer);
  }

  // Whole sequences, spread evenly over the training text, that do not overlap.
  const hx::Index available = (std::ssize(text.training()) - 1) / length;
  const hx::Index tokens = std::min(settings.tokens, available * length);
  const hx::Index sequences = (tokens + length - 1) / length;
  const hx::Index per_shard = std::max<hx::Index>(1, 8192 / length);
  const hx::Index shards = (sequences + per_shard - 1) / per_shard;
  const hx::FolderLock lock(settings.out);
  const std::string teacher = example::teacher_fingerprint(settings.model);
  prepare(settings, model.options().n_layer, 2 * tokens * width * hx::Index{sizeof(T)});

  example::Progress progress("capture", shards, tokens / shards);
  for (hx::Index shard = 0; shard < shards; ++shard) {
    std::vector<hx::Index> starts;
    std::vector<hx::Index> offsets;
    for (hx::Index i = shard * per_shard; i < std::min((shard + 1) * per_shard, sequences); ++i) {
      starts.push_back(i * available / sequences * length);
      offsets.push_back(i % per_shard * length);
    }
    const auto blocks = model.capture(example::Batch<B>(text.training(), starts, length).ids);
    const hx::Shape whole{std::ssize(starts) * length, width};
    const hx::Index rows = std::min(whole[0], tokens - shard * per_shard * length);
    const std::string number = std::to_string(1'000'000 + shard).substr(1);
    for (const hx::Index layer : settings.layers) {
      hx::require(hx::all_finite(blocks[layer].y), "the output of block ", layer,
                  " is not finite: the model has diverged");
      hx::SafetensorsWriter writer;
      writer.metadata.insert({{"teacher", teacher}, {"layer", std::to_string(layer)}});
      writer.add("x", blocks[layer].x.reshape(whole).slice(0, rows));
      writer.add("y", blocks[layer].y.reshape(whole).slice(0, rows));
      writer.add("offsets", hx::Tensor<hx::EigenCpu, hx::Index>({std::ssize(offsets)}, offsets));
      writer.write(layer_folder(settings, layer) / ("shard_" + number + ".safetensors"));
    }
    progress.update(shard + 1, hx::format_count(shard * per_shard * length + rows) + " tokens");
  }
  for (const hx::Index layer : settings.layers) hx::mark_finished(layer_folder(settings, layer));
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Caches each block's inputs and outputs over the first nine tenths of a text.");
  Settings settings;
  example::Target target;
  app.add_option("--model", settings.model, "A folder from train_lm")->required();
  app.add_option("--text", settings.text, "Any file")->required();
  app.add_option("--out", settings.out, "The folder for layer_0/ and so on")->required();
  app.add_option("--tokens", settings.tokens, "The most tokens for each layer")
      ->check(example::positive)
      ->capture_default_str();
  app.add_option("--layers", settings.layers, "The layers to record (all)")->delimiter(',');
  target.add_device_flag(app);
  return example::run(app, argc, argv, [&] {
    target.on_device([&]<class B, class T>() { capture<B, T>(settings); });
  });
}
