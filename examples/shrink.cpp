// Shrinks the feed-forward blocks of a Hugging Face model, with no Python and no text.

#include <hyperexpert/shrink.hpp>
#include <optional>
#include <string>

#include "common/model_job.hpp"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Narrows a model's feed-forward blocks, and writes the result as a model's folder.");
  std::string folder;
  std::string out;
  std::string layers;
  std::string ids_file;
  hx::ShrinkOptions options;
  example::Target target;
  app.add_option("--model", folder, "A Hugging Face folder")->required();
  app.add_option("--keep", options.keep, "The share of the chosen MLPs' parameters that stays")
      ->required();
  app.add_option("--out", out, "A new or empty folder, or that of a run to resume")->required();
  app.add_option("--layers", layers, "Such as 11-18 or 0,3,5-7 (all)");
  app.add_flag("--portable", options.portable, "Even widths: a stock checkpoint");
  auto* given = app.add_option("--ids", ids_file, "Token ids to fit on, as .npy or safetensors");
  app.add_option("--passes", options.passes,
                 "Of training (2, or down to 1 on much text); with 0, neurons are only refitted");
  app.add_flag("--overwrite", options.job.overwrite, "Replace a run of other settings");
  example::add_job_flags(app, options.job, options.exact);
  app.option_defaults()->always_capture_default();
  app.add_option("--tokens", options.tokens, "For the model to write, with no --ids")
      ->check(example::positive)
      ->excludes(given);
  app.add_option("--seed", options.seed, "For the text and the training");
  target.add_flags(app);

  return example::run(app, argc, argv, [&] {
    example::catch_stop_signals();
    options.layers = example::parse_layers(layers);
    std::optional<hx::HostIds> ids;
    if (given->count() > 0) ids = example::read_ids_for(folder, ids_file);
    hx::ModelResult result;
    target.dispatch([&]<class B, class T>() {
      result = hx::shrink<B, T>(folder, ids, out, options, example::shown_job(app, "shrink"));
    });
    example::print_result(result, out);
  });
}
