#pragma once

#include <concepts>
#include <cstdint>
#include <hyperexpert/tune.hpp>
#include <hyperexpert/walk/model_job.hpp>
#include <string>

#include "resumable.hpp"

namespace example {

struct LoraFlags {
  std::string model;
  std::string data;
  std::string out;
  std::string weights = "stored";
  hx::LoraOptions lora{.alpha = 16, .targets = {"all-linear"}};
  hx::Index batch = 8;
  hx::Index row = 2048;
  hx::Index epochs = 3;
  hx::Index steps = 0;
  double lr = 5e-4;
  std::uint64_t seed = 0;
  hx::RunOptions run{.checkpoint_every = 50};

  void add_flags(CLI::App& app) {
    app.add_option("--model", model, "A Hugging Face folder")->required();
    app.add_option("--data", data, "A file from `hyperexpert tokenize`")->required();
    app.add_option("--out", out, "The folder for the adapter")->required();
    app.add_option("--steps", steps, "Steps, in place of --epochs")->check(positive);
    app.option_defaults()->always_capture_default();
    app.add_option("--epochs", epochs, "Passes over the examples")->check(positive);
    app.add_option("--batch", batch, "Examples in a step, over all ranks")->check(positive);
    app.add_option("--row", row, "Tokens that are computed at once")->check(positive);
    app.add_option("--lr", lr, "The peak learning rate")->check(positive);
    app.add_option("--rank", lora.rank, "Of each adapter")->check(positive);
    app.add_option("--alpha", lora.alpha, "An adapter is scaled by this over its rank");
    app.add_option("--dropout", lora.dropout, "Of the adapters' inputs");
    app.add_option("--targets", lora.targets, "Such as q_proj,v_proj")->delimiter(',');
    app.add_option("--weights", weights, "How the frozen matrices are held")
        ->check(CLI::IsMember({"stored", "int8"}));
    app.add_option("--seed", seed, "For the adapters, the batches and dropout");
    add_run_flags(app, run);
  }

  /// What a resumed run must not change.
  template <class B, class T>
  hx::Metadata fixed(const hx::Decoder<B, T>& base, const hx::Examples& examples,
                     hx::Index all_steps) const {
    const auto text = [](const auto& value) { return hx::Record(value).dump(); };
    return {{"--model", hx::detail::fingerprint_of(*base.origin)},
            {"--data", examples.fingerprint()},
            {"--weights", weights},
            {"--dtype", std::same_as<T, float> ? "fp32" : "bf16"},
            {"--rank", text(lora.rank)},
            {"--alpha", text(lora.alpha)},
            {"--dropout", text(lora.dropout)},
            {"--targets", text(lora.targets)},
            {"--batch", text(batch)},
            {"--steps", text(all_steps)},
            {"--lr", text(lr)},
            {"--seed", text(seed)}};
  }

  void require_own_folder(const hx::RunFolder& folder) const {
    hx::require(!exists(folder.path() / "config.json"), out,
                " holds a model: choose another --out");
    hx::require(
        run.overwrite || folder.holds_run() || !exists(folder.path() / "adapter_config.json"), out,
        " holds an adapter: use --overwrite to replace it");
  }
};

}  // namespace example
