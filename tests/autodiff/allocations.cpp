// Counts every allocation of a steady training step: operator new's, and the back end's.

#include <atomic>
#include <cstdlib>
#include <new>

#include "hyperexpert/micro_deepseek.hpp"
#include "support/check.hpp"

namespace {
std::atomic<hx::Index> news{0};
}

// Not inlined, or g++ takes free() for a mismatch with new. Aligned new serves only the arenas'
// blocks.
__attribute__((noinline)) void* operator new(std::size_t bytes, std::align_val_t alignment) {
  ++news;
  void* data = nullptr;
  const std::size_t step = std::max(static_cast<std::size_t>(alignment), sizeof data);
  if (posix_memalign(&data, step, bytes > 0 ? bytes : 1) != 0) throw std::bad_alloc();
  return data;
}
__attribute__((noinline)) void* operator new(std::size_t bytes) {
  return operator new(bytes, std::align_val_t{alignof(std::max_align_t)});
}
__attribute__((noinline)) void* operator new(std::size_t bytes,
                                             const std::nothrow_t& /*tag*/) noexcept {
  ++news;
  return std::malloc(bytes > 0 ? bytes : 1);
}
__attribute__((noinline)) void operator delete(void* data) noexcept { std::free(data); }
__attribute__((noinline)) void operator delete(void* data, std::size_t /*bytes*/) noexcept {
  std::free(data);
}
__attribute__((noinline)) void operator delete(void* data,
                                               std::align_val_t /*alignment*/) noexcept {
  std::free(data);
}
__attribute__((noinline)) void operator delete(void* data, std::size_t /*bytes*/,
                                               std::align_val_t /*alignment*/) noexcept {
  std::free(data);
}

BOOST_AUTO_TEST_SUITE(allocations)

using B = hx::EigenCpu;
using Types = std::tuple<float, hx::bfloat16>;

hx::Index total() { return news + hx::allocation_count(); }

/// Checks the allocations of each step after the first, on a tape that has to grow.
template <class M, class Loss>
void check_steps(const M& model, hx::Optimizer&& optimizer, hx::Index expected, const Loss& loss) {
  hx::GrowingTape<B> tape;
  for (int step = 0; step < 6; ++step) {
    const hx::Index before = total();
    tape.clear();
    optimizer.zero_grad();
    tape.backward(loss(tape, step));
    const double norm = hx::clip_grad_norm(model, 1);
    optimizer.step();
    const hx::Index count = total() - before;
    BOOST_TEST(norm > 0);
    BOOST_TEST((step == 0 ? count > expected : count == expected),
               "step " << step << " made " << count);
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(an_experts_step_allocates_nothing, T, Types) {
  hx::Rng rng(1);
  const auto x = hx::randn<B, T>({2, 9, 8}, rng);
  for (const hx::Index chunk : {1, 4}) {
    const hx::GemmaHyperExpert<B, T> expert(
        {.d = 8, .c = 6, .r = 2, .b = 7, .normalize = true, .chunk = chunk}, rng);
    const auto loss = [&](hx::Recorder<B>& tape, int /*step*/) {
      hx::Variable<B, T> y = tape.use(x);
      for (int depth = 0; depth < 12; ++depth) y = expert(tape, y);
      return hx::rel_mse(tape, hx::scale(tape, y, 0.5), x);
    };
    check_steps(expert, hx::AdamW(expert), 0, loss);
    check_steps(expert, hx::AdamW(expert, {.lean = true}), 0, loss);
    check_steps(expert, hx::SGD(expert), 0, loss);
  }
}

/// The first step has one token, repeated, so most experts first train in a later one.
BOOST_AUTO_TEST_CASE_TEMPLATE(a_models_step_allocates_only_the_loads_that_it_returns, T, Types) {
  hx::Rng rng(2);
  hx::MicroDeepSeek<B, T> model({.vocab_size = 19,
                                 .block_size = 1,
                                 .n_layer = 3,
                                 .n_head = 2,
                                 .n_embd = 8,
                                 .dropout = 0,
                                 .num_experts = 8},
                                rng);
  model.splice(2, {{.d = 8, .c = 6, .r = 2, .b = 7, .chunk = 3, .boundaries = {1}}, rng});
  hx::Tensor<B, std::int32_t> ids({12, 1});
  constexpr hx::Index vectors_of_loads = 3;  // one for each MoE layer, and one that holds them
  check_steps(model, hx::AdamW(model), vectors_of_loads, [&](hx::Recorder<B>& tape, int step) {
    for (std::int32_t& id : ids.mutable_span())
      id = static_cast<std::int32_t>(rng.below(1 + 3 * step));
    return model(tape, ids, ids).loss;
  });
}

BOOST_AUTO_TEST_SUITE_END()
