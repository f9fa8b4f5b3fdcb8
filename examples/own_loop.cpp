// One's own training loop: an expert learns to stand in for an MoE layer and its residual.

#include <hyperexpert/expert.hpp>
#include <iostream>

namespace hx = hyperexpert;
using B = hx::EigenCpu;
using Expert = hx::GemmaHyperExpert<B, float>;

int main() try {
  constexpr int steps = 400;
  hx::Rng rng(42);
  const hx::MoEFeedForward<B, float> teacher({.n_embd = 32}, rng);
  const Expert expert({.d = 32, .c = 16, .r = 4, .b = 64}, rng);
  hx::AdamW optimizer(expert, {.beta2 = 0.99});
  const hx::CosineSchedule schedule{.lr = 3e-3, .warmup_steps = 20, .steps = steps};
  hx::Tape<B, Expert::tape_nodes + 1> tape;  // + 1: the loss

  for (int step = 0; step < steps; ++step) {
    const auto x = hx::randn<B, float>({256, 32}, rng);
    const auto change = teacher(x).output;  // with no tape: inference

    tape.clear();
    optimizer.zero_grad();
    const auto loss = hx::rel_mse(tape, expert.change(tape, x), change);
    tape.backward(loss);
    hx::clip_grad_norm(expert, 1);
    optimizer.set_lr(schedule(step));
    optimizer.step();
    if (step % 50 == 0 || step == steps - 1) std::cout << step << ": " << loss.item() << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
