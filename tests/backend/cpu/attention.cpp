#include "support/cpu_kernels.hpp"

BOOST_AUTO_TEST_SUITE(cpu_attention)

using B = hx::EigenCpu;

BOOST_AUTO_TEST_CASE(threads_may_part_the_heads_that_share_keys_anywhere) {
  const support::RestoreSettings restore;
  hx::Rng rng(1);
  for (const auto& [batch, key_heads] : {std::pair{1L, 1L}, {1, 3}, {2, 1}, {2, 9}}) {
    const auto q = hx::randn<B, double>({batch, 30, 9L * 8}, rng);
    const auto k = hx::randn<B, double>({batch, 30, key_heads * 8}, rng);
    const auto gradients = [&](int threads) {
      hx::set_cpu_threads(threads);
      hx::Tape<B, 3> tape;
      const auto keys = tape.watch(k);
      const auto values = tape.watch(k);
      const auto out = hx::attention(tape, q, keys, values, {.heads = 9});
      tape.backward(hx::sum(tape, hx::multiply(tape, out, q)));
      return std::pair{keys.grad(), values.grad()};
    };
    const auto [dk, dv] = gradients(1);
    for (const int threads : {2, 3, 4}) {
      const auto found = gradients(threads);
      BOOST_TEST(support::relative_error(found.first, dk) < 1e-14);
      BOOST_TEST(support::relative_error(found.second, dv) < 1e-14);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
