// For tests/python/decoder: loads a model's folder, and makes one kind of save of it.
//
//   save_probe MODEL OUT (folder | overwrite | stored | shards | weights | checkpoint | npy)
//
// The last three write OUT/file.

#include <hyperexpert/decoder.hpp>
#include <iostream>
#include <string_view>

namespace hx = hyperexpert;

namespace {

/// The origin's tensors, a layer to a file.
void save_in_shards(const std::filesystem::path& out, const hx::detail::ModelFolder& origin) {
  hx::detail::SavedConfig config(origin);
  std::vector<std::filesystem::path> shards;
  for (hx::Index layer = 0; layer < origin.config.depth(); ++layer) {
    hx::detail::SavedTensors shard(config);
    if (layer == 0) shard.add_stored_ends();
    config.describe(layer, shard.add_stored_layer(layer));
    shard.file.write(shards.emplace_back(out.string() + " shard " + std::to_string(layer)));
  }
  hx::detail::FolderWriter(out, origin, false).write(config.finished(), shards);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  try {
    const auto model = hx::load_decoder<hx::EigenCpu, float>(argv[1]);
    const std::filesystem::path out = argv[2];
    const std::string_view kind = argv[3];
    if (kind == "shards") {
      save_in_shards(out, *model.origin);
    } else if (kind == "weights") {
      hx::save(out / "file", model);
    } else if (kind == "checkpoint") {
      hx::SGD optimizer(model, {.lr = 1});
      hx::save_checkpoint(out / "file", model, optimizer, {});
    } else if (kind == "npy") {
      hx::save_npy(out / "file", model.head().value());
    } else {
      hx::save_decoder(out, model,
                       {.overwrite = kind == "overwrite", .stored_dtype = kind == "stored"});
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
