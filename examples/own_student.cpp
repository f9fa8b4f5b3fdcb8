// One's own student: a SwiGLU block, trained on the cache in the folder given.

#include <hyperexpert/distill.hpp>
#include <iostream>

namespace hx = hyperexpert;
using B = hx::EigenCpu;

/// y = x + down(silu(gate(x)) ⊙ up(x))
struct SwiGlu : hx::Layer<SwiGlu, B, float> {
  static constexpr std::size_t tape_nodes = 6;
  hx::Linear<B, float> gate, up, down;

  SwiGlu(hx::Index d, hx::Index hidden, hx::Rng& rng)
      : gate({d, hidden}, rng), up({d, hidden}, rng), down({hidden, d}, rng) {}
  auto forward(hx::Recorder<B>& tape, const hx::Variable<B, float>& x) const {
    const auto hidden = hx::multiply(tape, hx::silu(tape, gate(tape, x)), up(tape, x));
    return hx::add(tape, x, down(tape, hidden));
  }
  void visit(auto&& member) const {
    member("gate", gate);
    member("up", up);
    member("down", down);
  }
};

int main(int argc, char** argv) try {
  hx::require(argc == 2, "name a cache, as in: own_student runs/cache/layer_0");
  const hx::Cache cache(argv[1]);
  hx::Rng rng(1);
  const SwiGlu student(cache.width(), 2 * cache.width(), rng);
  const hx::Errors held_out = hx::fit(student, cache, {.steps = 300, .batch = 256, .lr = 1e-2});
  std::cout << "median held-out error: " << held_out.median << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
