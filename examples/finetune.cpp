// Finishes distilled experts end to end: inside the model, on its teacher's logits. Each expert was
// trained on the teacher's activations; here it meets those of the experts before it.

#include <filesystem>
#include <hyperexpert/train/loop.hpp>
#include <iostream>
#include <map>
#include <string>

#include "common/model_folder.hpp"
#include "common/progress.hpp"

namespace {

struct Settings {
  std::string model;
  std::string experts;
  std::string text;
  std::string out;
  hx::Index batch = 16;
  hx::Index steps = 300;
  double lr = 1e-2;
  std::uint64_t seed = 0;
};

template <class B, class T>
void finetune(const CLI::App& app, const Settings& settings) {
  const std::filesystem::path out = settings.out;
  const hx::FolderLock lock(out);
  hx::require(is_empty(out), settings.out, " is not empty: choose another --out");
  const auto teacher = example::load_teacher<B, T>(settings.model);
  const auto student = example::load_spliced<B, T>(settings.model, settings.experts);
  const hx::Index length = teacher.options().block_size;
  const example::Text text(settings.text, length);
  example::require_room_for_batch<B, T>(teacher.options(), settings.batch);
  const double before = text.score(student, "the model with " + settings.experts);
  const double target = text.score(teacher, settings.model);
  std::map<hx::Index, hx::Metadata> origins;
  for (const auto& [layer, file] : hx::expert_files(settings.experts))
    origins[layer] = hx::provenance_of(hx::Safetensors(file));

  hx::set_frozen(student, true);
  for (const auto& block : student.blocks) hx::set_frozen(block.expert, false);
  // distill folds its scales into the weights, so each tensor needs a rate in its own units.
  hx::AdamWOptions options{.beta2 = 0.99, .weight_decay = 0};
  hx::for_each_parameter(student, [&](std::string_view name, const auto& parameter) {
    const auto weights = hx::cast<float>(hx::copy_to<hx::EigenCpu>(parameter.value()));
    const double rms = std::sqrt(hx::as_eigen(weights).array().square().mean());
    options.groups.push_back(
        {.matches = [own = std::string(name)](std::string_view other,
                                              const hx::Shape&) { return other == own; },
         .lr_scale = rms});
  });
  hx::AdamW optimizer(student, options);
  const hx::CosineSchedule schedule{
      .lr = settings.lr, .warmup_steps = settings.steps / 10, .steps = settings.steps};

  hx::GrowingTape<B> tape;
  tape.set_training(false);  // no dropout: the teacher's logits have none
  const auto differentiate = [&](hx::Index step) {
    const example::Batch<B> batch(
        text.training(), text.random_starts(settings.seed, step + 1, settings.batch), length);
    tape.clear();
    const auto loss =
        hx::kl_divergence(tape, student(tape, batch.ids).logits, teacher(batch.ids).logits);
    tape.backward(loss);
    return loss.item();
  };
  hx::run_steps(student, optimizer, {settings.steps, schedule, differentiate},
                {.label = "finetune",
                 .callbacks = example::shown_progress(app, settings.batch * length, "KL")});

  const double after = text.score(student, "the tuned model");
  hx::mark_unfinished(out, "finetune");
  for (const auto& [layer, origin] : origins) {
    const auto folder = out / ("layer_" + std::to_string(layer));
    create_directories(folder);
    hx::save(folder / "expert.safetensors", *student.blocks[layer].expert, origin);
  }
  hx::mark_finished(out);
  std::cout << "held-out cross-entropy: " << before << " before, " << after << " after, " << target
            << " for the teacher\n";
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Trains spliced experts further, on their teacher's logits.");
  Settings settings;
  example::Target target;
  app.add_option("--model", settings.model, "A folder from train_lm")->required();
  app.add_option("--experts", settings.experts, "A folder from distill")->required();
  app.add_option("--text", settings.text, "Any file; its last tenth is held out")->required();
  app.add_option("--out", settings.out, "The folder for the new experts")->required();
  app.option_defaults()->always_capture_default();
  app.add_option("--batch", settings.batch, "Sequences in a step")->check(example::positive);
  app.add_option("--steps", settings.steps, "Steps")->check(example::positive);
  app.add_option("--lr", settings.lr, "The peak learning rate, relative to each tensor's RMS")
      ->check(example::positive);
  app.add_option("--seed", settings.seed, "For the batches");
  target.add_device_flag(app);
  return example::run(app, argc, argv, [&] {
    target.on_device([&]<class B, class T>() { finetune<B, T>(app, settings); });
  });
}
