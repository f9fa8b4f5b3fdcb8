// Fine-tunes a Hugging Face model with LoRA, on the examples that `hyperexpert tokenize` wrote.

#include <hyperexpert/tune.hpp>
#include <iostream>

#include "common/cluster.hpp"
#include "common/lora_flags.hpp"
#include "common/progress.hpp"

namespace {

template <class B, class T>
void tune(const CLI::App& app, const example::LoraFlags& s, const hx::Communicator& world) {
  const hx::Weights weights = s.weights == "int8" ? hx::Weights::int8 : hx::Weights::stored;
  auto model = hx::load_decoder<B, T>(s.model, {weights});
  const hx::Examples all = hx::read_examples(s.data, model);
  const auto parts = all.split(0.1, 128);
  const hx::Examples &training = parts.first, &held_out = parts.second;
  const hx::Index steps = s.steps > 0 ? s.steps : (s.epochs * training.size() - 1) / s.batch + 1;
  hx::Rng rng(s.seed);
  hx::add_lora(model, s.lora, rng);
  model.set_recompute(true);
  hx::broadcast_parameters(world, model);
  hx::AdamW optimizer(model, {.weight_decay = 0});

  std::optional<hx::FolderLock> lock;
  if (world.rank() == 0) lock.emplace(s.out);
  world.barrier();
  const hx::RunFolder run(s.out, s.run, s.fixed(model, all, steps), "adapter_model.safetensors");
  if (run.finished()) return void(std::cout << s.out << " has finished already\n");
  s.require_own_folder(run);

  const auto callbacks = example::shown_progress(app, s.batch * all.tokens() / all.size());
  double held_out_loss = NAN;
  const auto evaluate = [&](hx::Index step) {
    if (held_out.size() == 0) return;
    held_out_loss = hx::mean_loss(model, held_out.all(), s.row, world);
    callbacks.on_note("held-out loss after " + std::to_string(step) +
                      " steps: " + hx::format_number(held_out_loss, 4));
  };
  hx::GrowingTape<B> tape;
  const auto differentiate = [&](hx::Index step) {
    held_out_loss = NAN;
    if (step * 4 % steps < 4) evaluate(step);
    return hx::backpropagate(model, tape, training.batch(step, s.batch, s.seed), s.row, world);
  };
  const auto log_step = [&](const hx::StepReport& report, hx::MetricsLog& log) {
    hx::Record record{{"event", "train"}, {"step", report.step}, {"loss", report.loss}};
    if (!std::isnan(held_out_loss)) record["held_out_before"] = held_out_loss;
    log.write(record);
  };
  hx::RunContext context{"lora", &run, callbacks, world};
  context.callbacks.should_stop = example::should_stop;
  const hx::CosineSchedule schedule{
      .lr = s.lr, .warmup_steps = steps / 20, .steps = steps, .final_lr = s.lr / 10};
  auto log = hx::run_steps(model, optimizer, {steps, schedule, differentiate, log_step}, context);
  hx::require(log.has_value(), "stopped by a signal; run the same command with --resume to go on");
  evaluate(steps);
  if (world.rank() > 0) return;
  hx::save_adapter(s.out, model, {.overwrite = true});
  run.finish(*log, {{"held_out", held_out_loss}});
  std::cout << "wrote the adapter to " << s.out << '\n';
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Fine-tunes a model with LoRA. A tenth of the examples, up to 128, is held out.");
  example::LoraFlags s;
  example::Target target;
  s.add_flags(app);
  target.add_flags(app);

  example::Cluster cluster;
  return cluster.run(app, argc, argv, [&] {
    example::catch_stop_signals();
    target.local_rank = cluster.local_rank;
    if (target.dtype.empty() && hx::is_stored_in_bfloat16(s.model)) target.dtype = "bf16";
    target.dispatch([&]<class B, class T>() { tune<B, T>(app, s, cluster.world); });
  });
}
