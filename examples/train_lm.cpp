// Trains a MicroDeepSeek on the bytes of a text file.

#include <hyperexpert/train/loop.hpp>
#include <iostream>
#include <optional>
#include <string>

#include "common/cluster.hpp"
#include "common/progress.hpp"
#include "common/text.hpp"
#include "common/training_charts.hpp"

namespace {

struct Settings {
  std::string text;
  std::string out;
  hx::MicroDeepSeekOptions model{.vocab_size = example::vocab_size, .block_size = 128};
  hx::Index batch = 16;
  hx::Index steps = 2000;
  double lr = 1e-3;
  std::uint64_t seed = 0;
  hx::RunOptions run;
};

/// Leaves this rank's terms of the gradients. Returns what to log of the whole batch.
template <class B, class T>
hx::Record backpropagate(const hx::MicroDeepSeek<B, T>& model, hx::Recorder<B>& tape,
                         const example::Text& text, const std::vector<hx::Index>& starts,
                         const hx::Communicator& world) {
  const auto& options = model.options();
  const auto share = world.share(std::ssize(starts));
  std::vector<double> losses(2);
  std::vector loads(options.n_layer, std::vector<hx::Index>(options.num_experts));
  if (share.count > 0) {
    const example::Batch<B> batch(
        text.training(), std::span(starts).subspan(share.first, share.count), options.block_size);
    tape.clear();
    const auto out = model(tape, batch.ids, batch.targets);
    tape.backward(hx::scale(tape, out.loss, share.fraction));
    losses = {share.fraction * out.cross_entropy.item(), share.fraction * out.router_loss.item()};
    loads = out.loads;
  }
  if (options.routing.sigmoid_scores) hx::average_buffers(world, model);
  world.sum(std::span(losses));
  for (auto& layer : loads) world.sum(std::span(layer));
  return {{"event", "train"},
          {"cross_entropy", losses[0]},
          {"router_loss", losses[1]},
          {"loads", loads}};
}

template <class B, class T>
void train(const CLI::App& app, const Settings& settings, const hx::Communicator& world) {
  using Model = hx::MicroDeepSeek<B, T>;
  hx::Rng rng(settings.seed);
  Model model(settings.model, rng);
  const example::Text text(settings.text, settings.model.block_size);
  example::require_room_for_batch<B, T>(settings.model, world.share(settings.batch).count);
  if (settings.model.top_k == 1 && settings.model.num_experts > 1 &&
      settings.model.routing.renormalize) {
    std::cout << "note: with --top-k 1 the renormalised weight is always 1, so the gate learns "
                 "next to nothing; add --no-renormalize\n";
  }
  hx::AdamW optimizer(model, {.beta2 = 0.99,
                              .weight_decay = 0.1,
                              .groups = {{.matches = hx::is_vector, .weight_decay = 0}}});
  const hx::CosineSchedule schedule{.lr = settings.lr,
                                    .warmup_steps = settings.steps / 20,
                                    .steps = settings.steps,
                                    .final_lr = settings.lr / 10};

  hx::Metadata fixed = model.metadata();  // what a resumed run must not change
  fixed.insert({{"text", text.fingerprint()},
                {"batch", std::to_string(settings.batch)},
                {"steps", std::to_string(settings.steps)},
                {"lr", hx::Record(settings.lr).dump()},
                {"seed", std::to_string(settings.seed)},
                {"dtype", std::same_as<T, float> ? "fp32" : "bf16"}});
  std::optional<hx::FolderLock> lock;
  if (world.rank() == 0) lock.emplace(settings.out);
  world.barrier();
  const hx::RunFolder run(settings.out, settings.run, fixed, "model.safetensors");
  if (run.finished()) return void(std::cout << settings.out << " has finished already\n");
  hx::broadcast_parameters(world, model);

  hx::GrowingTape<B> tape;
  hx::Record record;
  const auto differentiate = [&](hx::Index step) {
    record = backpropagate(model, tape, text,
                           text.random_starts(settings.seed, step, settings.batch), world);
    return hx::number_of(record["cross_entropy"]) / world.size();
  };
  const auto log_step = [&](const hx::StepReport& report, hx::MetricsLog& log) {
    const auto times_in_all = [&](hx::Index count) {
      return report.step * count % settings.steps < count;
    };
    record["step"] = report.step;
    if (times_in_all(10)) record["held_out"] = text.cross_entropy(model, 8192);
    if (times_in_all(200) && !report.skipped) log.write(record);
  };
  hx::TrainCallbacks callbacks =
      example::shown_progress(app, settings.batch * settings.model.block_size);
  callbacks.should_stop = example::should_stop;
  auto log = hx::run_steps(model, optimizer, {settings.steps, schedule, differentiate, log_step},
                           {"train", &run, callbacks, world});
  hx::require(log.has_value(), "stopped by a signal; run the same command with --resume to go on");
  if (world.rank() > 0) return;

  const double cross_entropy = text.score(model, "the model");
  hx::save(run.path() / "model.safetensors", model);
  const std::string summary = hx::format_count(model.footprint()) +
                              " parameters; held-out cross-entropy " +
                              hx::format_number(cross_entropy, 5) + " nats per byte";
  hx::Report report("MicroDeepSeek on " + std::filesystem::path(settings.text).filename().string());
  report.paragraph(summary);
  example::add_training_charts(report, log->records());
  report.write(run.path() / "report.html");
  run.finish(*log, {{"cross_entropy", cross_entropy}, {"parameters", model.footprint()}});
  std::cout << summary << "\nReport: " << (run.path() / "report.html").string() << '\n';
}

void add_moe_flags(CLI::App& app, hx::MicroDeepSeekOptions& model) {
  hx::RoutingOptions& routing = model.routing;
  app.add_flag_callback(
      "--no-renormalize", [&routing] { routing.renormalize = false; },
      "Do not divide the chosen scores by their sum; for --top-k 1");
  app.add_option("--logit-loss", routing.logit_loss, "Times the router's mean squared logit");
  app.add_option("--balance-loss", routing.balance_loss, "Times the loads' imbalance");
  app.add_option("--z-loss", routing.z_loss, "Times the router's mean squared logsumexp");
  app.add_flag("--sigmoid-scores", routing.sigmoid_scores, "Route as DeepSeek-V3 does");
  app.add_option("--bias-rate", routing.bias_rate, "With those, the balancing bias's step");
  app.add_flag("--detach-routing-weights", model.detach_routing_weights,
               "Train the gate on the router loss alone");
  app.add_option("--hidden-mult", model.experts.hidden_mult, "An expert's width, over --n-embd");
  app.add_option("--hidden", model.experts.hidden,
                 "An expert's width itself, in place of --hidden-mult");
  app.add_flag("--gated", model.experts.gated, "SwiGLU experts");
  app.add_option("--shared", model.experts.shared, "Experts that every token uses");
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Trains a MicroDeepSeek on a text's bytes, holding out the last tenth.");
  Settings settings;
  example::Target target;
  app.add_option("--text", settings.text, "Any file")->required();
  app.add_option("--out", settings.out, "The folder to write")->required();
  app.option_defaults()->always_capture_default();
  app.add_option("--n-layer", settings.model.n_layer, "Layers")->check(example::positive);
  app.add_option("--n-head", settings.model.n_head, "Attention heads");
  app.add_option("--n-embd", settings.model.n_embd, "The width");
  app.add_option("--block-size", settings.model.block_size, "Tokens in a sequence");
  app.add_option("--num-experts", settings.model.num_experts, "Experts in a layer");
  app.add_option("--top-k", settings.model.top_k, "Experts for each token");
  add_moe_flags(app, settings.model);
  app.add_option("--dropout", settings.model.dropout, "The dropout rate");
  app.add_option("--batch", settings.batch, "Sequences in a step, over all ranks")
      ->check(example::positive);
  app.add_option("--steps", settings.steps, "Steps")->check(example::positive);
  app.add_option("--lr", settings.lr, "The peak learning rate")->check(example::positive);
  app.add_option("--seed", settings.seed, "For the weights, the batches and dropout");
  example::add_run_flags(app, settings.run);
  target.add_flags(app);

  example::Cluster cluster;
  return cluster.run(app, argc, argv, [&] {
    example::catch_stop_signals();
    target.local_rank = cluster.local_rank;
    target.dispatch([&]<class B, class T>() { train<B, T>(app, settings, cluster.world); });
  });
}
