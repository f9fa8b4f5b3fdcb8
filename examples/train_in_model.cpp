// Puts a GemmaHyperExpert in place of one block of a real model, and trains it there, on the KL to
// the model as it was. With no ids, the model writes its own text.

#include <hyperexpert/decoder.hpp>
#include <iostream>
#include <string>

namespace hx = hyperexpert;
using B = hx::EigenCpu;
using T = float;

int main(int argc, char** argv) try {
  hx::require(argc >= 4 && argc <= 6, "usage: train_in_model MODEL LAYER OUT [STEPS [IDS]]");
  auto model = hx::load_decoder<B, T>(argv[1]);
  const hx::Index layer = std::stoll(argv[2]);
  const hx::Index d = model.block(layer).form.d;
  const hx::Index steps = argc > 4 ? std::stoll(argv[4]) : 100;

  hx::Rng rng(1);
  const auto ids =
      argc > 5 ? hx::read_ids<B>(argv[5], 128) : hx::own_text(model, {.tokens = 8192}, rng);
  const auto teacher = model.hidden(ids);  // all that the KL needs: there is no second model
  const hx::Index batch = 4;               // sequences; the first batch is held out
  const hx::Index batches = ids.shape()[0] / batch;
  hx::require(batches > 1, "the text needs at least ", 2 * batch * ids.shape()[1], " tokens");
  const auto held_out = [&] {
    return model.kl_divergence(ids.slice(0, batch), teacher.slice(0, batch)).item();
  };

  hx::set_frozen(model, true);
  const hx::GemmaHyperExpertOptions sizes{
      .d = d, .c = d / 8, .r = 4, .b = d / 4, .normalize = true};
  auto& expert = model.splice(layer, hx::GemmaHyperExpert<B, T>(sizes, rng));
  hx::AdamW optimizer(expert, {.lr = 2e-3});
  hx::GrowingTape<B> tape;
  std::cout << "held-out KL with no block: " << held_out() << '\n';

  for (hx::Index step = 0; step < steps; ++step) {
    const hx::Index first = batch * (1 + step % (batches - 1));
    tape.clear();
    optimizer.zero_grad();
    const auto kl = model.kl_divergence(tape, ids.slice(first, first + batch),
                                        teacher.slice(first, first + batch));
    tape.backward(kl);
    optimizer.step();
    if (step % 10 == 0) std::cout << "step " << step << ": KL " << kl.item() << '\n' << std::flush;
  }

  std::cout << "held-out KL with the expert: " << held_out() << '\n';
  hx::save_decoder(argv[3], model);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
