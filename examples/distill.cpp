// Trains a GemmaHyperExpert on the cached inputs and outputs of a block, or of many blocks. Or
// turns the blocks of a model's folder into such experts, with one layer in memory at a time.

#include <filesystem>
#include <hyperexpert/distill.hpp>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "common/cluster.hpp"
#include "common/model_job.hpp"

namespace {

void add_training_flags(CLI::App& app, hx::DistillOptions& options) {
  const auto add_list = [&](const char* flag, std::vector<hx::Index>& values, const char* help) {
    app.add_option(flag, values, help)->delimiter(',');
  };
  add_list("--c", options.c, "The width of the generators' code (d/8); several sweep");
  add_list("--r", options.r, "The rank of the generated expert (4); several sweep");
  add_list("--b", options.b, "The width of the dense base (d); several sweep");
  const auto set_form = [&](const std::string& name) {
    options.form = name == "gated" ? hx::GeneratorForm::gated : hx::GeneratorForm::reference;
  };
  app.add_option_function<std::string>("--form", set_form,
                                       "The generator's form (reference; with --model, gated)")
      ->check(CLI::IsMember({"reference", "gated"}));
  app.add_option("--top-k", options.top_k, "With --form gated, the codes that a token uses (all)")
      ->check(example::positive);
  app.add_option("--budget", options.budget, "The most parameters over all layers");
  app.add_option("--multiple", options.multiple,
                 "Of the sizes that --budget chooses; 8 suits a GPU")
      ->capture_default_str();
  app.add_option("--steps", options.steps,
                 "Steps for each layer (1500; with --model, two passes over the text)");
  app.add_option("--batch", options.batch, "Tokens in a step")->capture_default_str();
  app.add_option("--lr", options.lr,
                 "The peak learning rate (0.005 * sqrt(128/d); gated: twice that)");
  app.add_option("--seed", options.seed, "For the weights and the order")->capture_default_str();
  app.add_flag("--normalize,!--no-normalize", options.normalize,
               "Normalise each token inside the expert (off; with --model, on)");
  app.add_flag("--baseline", options.baseline, "Also train dense MLPs of the same size");
  app.add_option("--chunk", options.chunk, "Tokens that share one generated U and V")
      ->capture_default_str();
  app.add_flag("--base-only", options.base_only, "Train the dense base alone, with no generator");
  app.add_flag("--lean", options.lean, "With bf16, train in 8 bytes a parameter, not 16");
  app.add_option("--buffer-mib", options.buffer_mib, "The buffer that mixes tokens, in MiB")
      ->capture_default_str();
  app.add_flag("--uint16-is-bf16", options.npy.uint16_is_bfloat16,
               "Read 16-bit integers in .npy files as bf16");
  example::add_run_flags(app, options.run);
}

void print_row(const hx::Report::Row& row) {
  std::cout << "  " << std::left << std::setw(14) << row[0] << std::setw(34) << row[1]
            << std::right;
  for (std::size_t i = 2; i < row.size(); ++i) std::cout << ' ' << std::setw(10) << row[i];
  std::cout << '\n';
}

void print_results(const std::filesystem::path& out) {
  std::cout << "\nHeld-out errors; pooled and median are relative to the block's change y - x.\n";
  print_row(hx::error_table_header());
  for (const hx::DistilledLayer& layer : hx::read_distilled(out)) {
    if (!layer.name.empty()) std::cout << layer.name << '\n';
    for (const hx::Report::Row& row : hx::error_table(layer)) print_row(row);
    if (const std::string note = hx::top_k_note(layer); !note.empty())
      std::cout << "  " << note << '\n';
  }
  std::cout
      << "\nThese errors say little about the model's KL: an expert that halves the median can be "
         "worse\nthan no block. Measure that with evaluate, or use --model, which reports it.\n";
  std::cout << "\nReport: " << (out / "report.html").string() << '\n';
}

/// What --model has of its own, and then what it shares with --cache, where that was given.
struct ModelFlags {
  std::string folder;
  std::string ids;
  hx::DistillModelOptions options;

  void add(CLI::App& app) {
    auto* model = app.add_option("--model", folder, "A Hugging Face folder, in place of --cache");
    model->needs(app.add_option("--ids", ids, "With --model, token ids as .npy or safetensors"));
    app.add_option("--keep", options.keep, "With --model, each expert's share of its block's size");
    example::add_job_flags(app, options.job, options.exact);
    for (const char* flag : {"--ids", "--keep", "--stream-mib", "--exact"})
      app.get_option(flag)->needs(model);
    for (const char* flag :
         {"--cache", "--budget", "--baseline", "--chunk", "--base-only", "--uint16-is-bf16"})
      model->excludes(flag);
  }

  void take(const CLI::App& app, const hx::DistillOptions& shared) {
    const auto one = [](const char* flag, const std::vector<hx::Index>& sizes) {
      hx::require(sizes.size() <= 1, "with --model, ", flag,
                  " takes one size; only --cache sweeps");
      return sizes.empty() ? std::nullopt : std::optional(sizes.front());
    };
    options.c = one("--c", shared.c);
    options.r = one("--r", shared.r);
    options.b = one("--b", shared.b);
    options.layers = shared.layers;
    options.top_k = shared.top_k;
    options.batch = shared.batch;
    options.lr = shared.lr;
    options.seed = shared.seed;
    options.lean = shared.lean;
    options.multiple = shared.multiple;
    options.buffer_mib = shared.buffer_mib;
    options.job.overwrite = shared.run.overwrite;
    options.job.checkpoint_every = shared.run.checkpoint_every;
    if (app.count("--form") > 0) options.form = shared.form;
    if (app.count("--normalize") > 0) options.normalize = shared.normalize;
    if (app.count("--steps") > 0) options.steps = shared.steps;
  }
};

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app(
      "Trains an expert on a cache of a block's inputs x and outputs y, or one for each block of a "
      "model.");
  std::string cache;
  std::string out;
  std::vector<std::string> layers;
  hx::DistillOptions options;
  ModelFlags model;
  example::Target target;
  app.add_option("--cache", cache, "A folder of shards, or of layer_N folders of them");
  app.add_option("--out", out, "The folder to write")->required();
  app.add_option("--layers", layers, "The layers to train, such as 11-18 or 0,3,5-7 (all)");
  add_training_flags(app, options);
  model.add(app);
  target.add_flags(app);

  example::Cluster cluster;
  return cluster.run(app, argc, argv, [&] {
    example::catch_stop_signals();
    target.local_rank = cluster.local_rank;
    for (const std::string& some : layers) {
      for (const hx::Index layer : example::parse_layers(some)) options.layers.push_back(layer);
    }
    if (!model.folder.empty()) {
      model.take(app, options);
      const hx::HostIds ids = example::read_ids_for(model.folder, model.ids);
      hx::ModelResult result;
      target.dispatch([&]<class B, class T>() {
        result = hx::distill_model<B, T>(model.folder, ids, out, model.options,
                                         example::shown_job(app, "distill"), cluster.world);
      });
      return example::print_result(result, out);
    }
    hx::require(!cache.empty(),
                "--cache is required and must not be empty, unless --model is given");
    hx::DistillCallbacks callbacks = example::shown_progress(app, options.batch);
    callbacks.should_stop = example::should_stop;
    target.dispatch([&]<class B, class T>() {
      const bool finished = hx::distill<B, T>(cache, out, options, callbacks, cluster.world);
      hx::require(finished, "stopped by a signal; run the same command with --resume to go on");
    });
    if (cluster.world.rank() == 0) print_results(out);
  });
}
