// Trains a MicroDeepSeek on the bytes of a text file.

#include <hyperexpert/train/loop.hpp>
#include <iostream>
#include <string>

#include "cluster.hpp"
#include "progress.hpp"
#include "text.hpp"
#include "training_charts.hpp"

namespace {

constexpr hx::Index max_layers = 128;  // a tape's capacity is fixed at compile time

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

/// Leaves the gradients of the whole batch's loss on every rank. Returns what to log of it.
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
  hx::all_reduce_gradients(world, model);
  world.sum(std::span(losses));
  for (auto& layer : loads) world.sum(std::span(layer));
  return {{"event", "train"},
          {"cross_entropy", losses[0]},
          {"router_loss", losses[1]},
          {"loads", loads}};
}

template <class B, class T>
void train(const Settings& settings, const hx::Communicator& world) {
  using Model = hx::MicroDeepSeek<B, T>;
  hx::Rng rng(settings.seed);
  Model model(settings.model, rng);
  const example::Text text(settings.text, settings.model.block_size);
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
  const hx::RunFolder run(settings.out, settings.run, fixed);
  if (run.finished()) return void(std::cout << settings.out << " has finished already\n");
  hx::Index step = run.restore(model, optimizer).step;
  hx::broadcast_parameters(world, model);
  world.barrier();
  const bool writes = world.rank() == 0;
  hx::MetricsLog log = writes ? run.start(step) : hx::MetricsLog();

  hx::Tape<B, Model::tape_nodes(max_layers) + 1> tape;
  hx::StepGuard guard;
  example::Progress progress("train", settings.steps, settings.batch * settings.model.block_size,
                             step);
  while (step < settings.steps) {
    optimizer.zero_grad();
    optimizer.set_lr(schedule(step));
    hx::Record record = backpropagate(
        model, tape, text, text.random_starts(settings.seed, step, settings.batch), world);
    record["step"] = ++step;
    if (guard.accept(step, hx::clip_grad_norm(model, 1))) {
      optimizer.step();
    } else {
      record["event"] = "skipped";
      progress.say("skipped step " + std::to_string(step) + ": its gradient is not finite");
    }

    const auto times_in_all = [&](hx::Index count) {
      return step * count % settings.steps < count;
    };
    if (writes && times_in_all(10)) record["held_out"] = text.cross_entropy(model, 8192);
    if (times_in_all(200) || !guard.healthy()) log.write(record);
    progress.update(step, "loss " + hx::format_number(hx::number_of(record["cross_entropy"]), 3));
    const bool stop = example::Cluster::should_stop(world);
    if (writes && guard.healthy() && (stop || run.due(step))) run.save(model, optimizer, step);
    hx::require(!stop, "stopped by a signal; run the same command with --resume to go on");
  }
  if (!writes) return;

  hx::save(run.path() / "model.safetensors", model);
  const double cross_entropy = text.cross_entropy(model);
  const std::string summary = hx::format_count(model.footprint()) +
                              " parameters; held-out cross-entropy " +
                              hx::format_number(cross_entropy, 5) + " nats per byte";
  hx::Report report("MicroDeepSeek on " + std::filesystem::path(settings.text).filename().string());
  report.paragraph(summary);
  example::add_training_charts(report, log.records());
  report.write(run.path() / "report.html");
  run.finish(log, {{"cross_entropy", cross_entropy}, {"parameters", model.footprint()}});
  std::cout << summary << "\nReport: " << (run.path() / "report.html").string() << '\n';
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Trains a MicroDeepSeek on a text's bytes, holding out the last tenth.");
  Settings settings;
  example::Target target;
  app.add_option("--text", settings.text, "Any file")->required();
  app.add_option("--out", settings.out, "The folder to write")->required();
  app.option_defaults()->always_capture_default();
  app.add_option("--n-layer", settings.model.n_layer, "Layers")
      ->check(CLI::Range(hx::Index{1}, max_layers));
  app.add_option("--n-head", settings.model.n_head, "Attention heads");
  app.add_option("--n-embd", settings.model.n_embd, "The width");
  app.add_option("--block-size", settings.model.block_size, "Tokens in a sequence");
  app.add_option("--num-experts", settings.model.num_experts, "Experts in a layer");
  app.add_option("--top-k", settings.model.top_k, "Experts for each token");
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
    target.dispatch([&]<class B, class T>() { train<B, T>(settings, cluster.world); });
  });
}
