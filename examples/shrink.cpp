// Shrinks the feed-forward blocks of a Hugging Face model, with no Python and no text.

#include <charconv>
#include <filesystem>
#include <hyperexpert/shrink.hpp>
#include <iostream>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

#include "common/program.hpp"

namespace {

/// "3,11-18"
std::vector<hx::Index> parse_layers(const std::string& text) {
  std::vector<hx::Index> layers;
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ',');) {
    const char* end = item.data() + item.size();
    std::uint16_t first = 0;
    auto read = std::from_chars(item.data(), end, first);
    std::uint16_t last = first;
    if (read.ec == std::errc{} && *read.ptr == '-') read = std::from_chars(read.ptr + 1, end, last);
    hx::require(read.ec == std::errc{} && read.ptr == end && first <= last,
                "--layers must look like 11-18 or 0,3,5-7, but is '", text, "'");
    for (hx::Index layer = first; layer <= last; ++layer) layers.push_back(layer);
  }
  return layers;
}

void report_layer(const hx::ShrunkLayer& done) {
  std::cout << "layer " << done.layer << ": " << std::reduce(done.widths.begin(), done.widths.end())
            << " neurons, predicted KL " << done.kl.before << " refitted and " << done.kl.after
            << " trained\n"
            << std::flush;
}

void report_text(hx::Index written, hx::Index all) {
  std::cout << "wrote " << written << " of " << all << " tokens\n" << std::flush;
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Narrows a model's feed-forward blocks, and writes the result as a model's folder.");
  std::string folder;
  std::string out;
  std::string layers;
  std::string ids_file;
  hx::Index tokens = 49152;
  hx::ShrinkOptions options{.on_layer = report_layer};
  example::Target target;
  app.add_option("--model", folder, "A Hugging Face folder")->required();
  app.add_option("--keep", options.keep, "The share of the chosen MLPs' parameters that stays")
      ->required();
  app.add_option("--out", out, "A new or empty folder")->required();
  app.add_option("--layers", layers, "Such as 11-18 or 0,3,5-7 (all)");
  app.add_flag("--portable", options.portable, "Even widths: a stock checkpoint");
  auto* given = app.add_option("--ids", ids_file, "Token ids to fit on, as .npy or safetensors");
  app.option_defaults()->always_capture_default();
  app.add_option("--tokens", tokens, "For the model to write, with no --ids")
      ->check(example::positive)
      ->excludes(given);
  app.add_option("--passes", options.passes, "Of training; with 0, neurons are only refitted");
  app.add_option("--seed", options.seed, "For the text and the training");
  target.add_flags(app);
  app.get_option("--dtype")->description(
      "The scalar type; by default the checkpoint's, or else fp32");

  return example::run(app, argc, argv, [&] {
    options.layers = parse_layers(layers);
    if (target.dtype.empty()) target.dtype = hx::is_stored_in_bfloat16(folder) ? "bf16" : "fp32";
    hx::require(!std::filesystem::exists(out) ||
                    (std::filesystem::is_directory(out) && std::filesystem::is_empty(out)),
                out, " already holds something: choose a new or empty --out");

    target.dispatch([&]<class B, class T>() {
      auto model = hx::load_decoder<B, T>(folder);
      hx::check_shrink(model, options);
      std::filesystem::create_directories(out);

      hx::Rng rng(options.seed);
      const hx::Index context = model.options().context;
      const auto ids = given->count() > 0
                           ? hx::read_ids<B>(ids_file, context > 0 && context < 512 ? context : 512)
                           : hx::own_text(model,
                                          {.tokens = tokens,
                                           .vocabulary = hx::read_vocabulary(folder),
                                           .on_batch = report_text},
                                          rng);
      const hx::Index before = model.footprint();
      const double kl = hx::shrink(model, ids, options);
      hx::save_decoder(out, model);
      std::cout << "Wrote " << out << ", with " << model.footprint() << " of " << before
                << " parameters.\nOn held-out text of the kind that it was fitted on, its KL to "
                   "the teacher is "
                << kl << " nats. Other text costs more.\n";
    });
  });
}
