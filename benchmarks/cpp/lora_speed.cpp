// LoRA's speed and memory. benchmarks/lora.py sets them beside peft's.

#include <hyperexpert/tune.hpp>
#include <iostream>
#include <string>

#include "../../examples/common/program.hpp"
#include "timing.hpp"

namespace {

struct Settings {
  std::string model;
  std::string data;
  hx::LoraOptions lora{.alpha = 16};
  hx::Index row = 2048;
  hx::Index steps = 2;
  bool int8 = false;
};

template <class B, class T>
void measure(const Settings& settings) {
  auto model = hx::load_decoder<B, T>(settings.model,
                                      {settings.int8 ? hx::Weights::int8 : hx::Weights::stored});
  const hx::Examples examples = hx::read_examples(settings.data, model);
  hx::Rng rng(1);
  hx::add_lora(model, settings.lora, rng);
  model.set_recompute(true);
  hx::AdamW optimizer(model, {.lr = 1e-4});
  hx::GrowingTape<B> tape;
  for (hx::Index step = 0; step < settings.steps; ++step) {
    std::cout << benchmark::seconds_of([&] {
      optimizer.zero_grad();
      hx::backpropagate(model, tape, examples.all(), settings.row);
      optimizer.step();
      B::synchronize();
    }) << '\n';
  }
  std::cout << benchmark::peak_resident_bytes() << '\n';
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Each step's seconds on all the examples, and then the peak of resident bytes.");
  Settings settings;
  example::Target target;
  app.add_option("--model", settings.model, "A Hugging Face folder")->required();
  app.add_option("--data", settings.data, "A file from `hyperexpert tokenize`")->required();
  app.add_option("--rank", settings.lora.rank);
  app.add_option("--targets", settings.lora.targets);
  app.add_option("--row", settings.row, "Tokens that are computed at once");
  app.add_option("--steps", settings.steps)->check(example::positive);
  app.add_flag("--int8", settings.int8, "Hold the frozen matrices in 8 bits");
  target.add_flags(app);
  return example::run(app, argc, argv, [&] {
    target.dispatch([&]<class B, class T>() { measure<B, T>(settings); });
  });
}
