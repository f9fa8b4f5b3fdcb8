// Puts a GemmaHyperExpert in place of one block of a real model, and trains it there.

#include <CLI/CLI.hpp>
#include <cmath>
#include <hyperexpert/decoder.hpp>
#include <iostream>

namespace hx = hyperexpert;
using B = hx::EigenCpu;

int main(int argc, char** argv) try {
  CLI::App app("Trains a hyper-expert inside a model, on the KL to the model as it was.");
  std::string folder, out, file;
  hx::Index layer = 0, steps = 100;
  app.add_option("--model", folder, "A Hugging Face folder")->required();
  app.add_option("--layer", layer, "The block to replace")->required();
  app.add_option("--out", out, "A new folder for the result")->check(CLI::NonexistentPath);
  app.add_option("--ids", file, "Token ids; with none, the model writes its own text");
  app.add_option("--steps", steps, "Of 4 sequences each (100)")->check(CLI::NonNegativeNumber);
  CLI11_PARSE(app, argc, argv);

  auto model = hx::load_decoder<B, float>(folder);
  const hx::Index d = model.block(layer).form.d;
  hx::Rng rng(1);
  const auto ids = file.empty() ? hx::own_text(model, {.tokens = 8192}, rng)
                                : hx::read_ids<B>(file, model.options(), 128);
  const hx::Index batches = ids.shape()[0] / 4;  // the first is held out
  hx::require(batches > 1, "the text must make 8 sequences, but has shape ", ids.shape());
  const auto batch = [](const auto& all, hx::Index i) { return all.slice(4 * i, 4 * i + 4); };
  const auto teacher = model.hidden(ids);  // all that the KL needs: there is no second model
  const auto finite = [&](const auto& kl) {
    hx::require(std::isfinite(kl.item()), "the KL is ", kl.item(),
                ", so nothing was saved: ", folder,
                " computes values that are not finite, or the expert has diverged");
    return kl.item();
  };
  const auto held_out = [&] {
    return finite(model.kl_divergence(batch(ids, 0), batch(teacher, 0)));
  };

  hx::set_frozen(model, true);
  const hx::GemmaHyperExpertOptions sizes{.d = d, .c = d / 8, .r = 4, .b = d, .normalize = true};
  auto& expert = model.splice(layer, hx::GemmaHyperExpert<B, float>(sizes, rng));
  hx::AdamW optimizer(expert, {.lr = 2e-3});
  hx::GrowingTape<B> tape;
  tape.set_training(false);  // no dropout, as in the teacher
  const float before = held_out();
  std::cout << "held-out KL with no block: " << before << '\n';
  for (hx::Index step = 0; step < steps; ++step) {
    const hx::Index i = 1 + step % (batches - 1);
    tape.clear();
    optimizer.zero_grad();
    const auto kl = model.kl_divergence(tape, batch(ids, i), batch(teacher, i));
    const float value = finite(kl);
    tape.backward(kl);
    optimizer.step();
    if (step % 10 == 0) std::cout << "step " << step << ": KL " << value << '\n' << std::flush;
  }
  const float after = held_out();
  std::cout << "held-out KL with the expert: " << after << '\n';
  if (out.empty()) return 0;
  for (const auto& name : hx::save_decoder(out, model).left_behind)
    std::cout << "not copied: " << name << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
