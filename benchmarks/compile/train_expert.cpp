// For compile time: a program that trains an expert.

#include <hyperexpert/expert.hpp>
#include <iostream>

namespace hx = hyperexpert;
using B = hx::EigenCpu;
using Expert = hx::GemmaHyperExpert<B, float>;

int main() {  // NOLINT(bugprone-exception-escape): it is only compiled
  hx::Rng rng(42);
  const Expert expert({.d = 64, .c = 32, .r = 4, .b = 16}, rng);
  hx::AdamW optimizer(expert, {.lr = 1e-3});
  hx::Tape<B, Expert::tape_nodes + 1> tape;
  const auto x = hx::randn<B, float>({128, 64}, rng);
  const auto y = hx::randn<B, float>(x.shape(), rng);
  for (int step = 0; step < 100; ++step) {
    tape.clear();
    optimizer.zero_grad();
    const auto loss = hx::rel_mse(tape, expert(tape, x), y);
    tape.backward(loss);
    optimizer.step();
    std::cout << loss.item() << '\n';
  }
}
