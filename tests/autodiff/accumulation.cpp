#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(accumulation)

using B = support::Backend;
using Half = hx::bfloat16;

/// Adds x to the parameter's gradient.
void add(const hx::Parameter<B, Half>& parameter, const hx::Tensor<B, Half>& x,
         hx::Tape<B, 2>& tape) {
  tape.clear();
  tape.backward(hx::sum(tape, hx::multiply(tape, parameter, x)));
}

BOOST_AUTO_TEST_CASE(a_bfloat16_gradient_over_many_passes_is_rounded_once) {
  hx::Rng rng(1);
  const hx::Parameter<B, Half> parameter(hx::zeros<B, Half>({64}));
  hx::Tape<B, 2> tape;
  std::vector<double> exact(64);
  for (int pass = 0; pass < 1024; ++pass) {
    std::vector<Half> x(exact.size());
    for (std::size_t i = 0; i < x.size(); ++i) exact[i] += x[i] = Half(1 + rng.normal());
    add(parameter, hx::Tensor<B, Half>({64}, x), tape);
  }
  BOOST_TEST(support::relative_error(parameter.grad(), exact) < 2.5e-3);
}

BOOST_AUTO_TEST_CASE(it_follows_what_is_done_to_the_gradient_between_passes) {
  hx::Parameter<B, Half> parameter(hx::zeros<B, Half>({1}));
  const auto one = hx::full<B, Half>({1}, 1);
  hx::Tape<B, 2> tape;
  const auto after_passes = [&](int passes) {
    for (int pass = 0; pass < passes; ++pass) add(parameter, one, tape);
    return parameter.grad().item();
  };
  BOOST_TEST(after_passes(1) == 1);
  const hx::Index allocations = hx::allocation_count();
  parameter.zero_grad();
  BOOST_TEST(after_passes(1) == 1);
  BOOST_TEST(hx::allocation_count() == allocations);
  BOOST_TEST(after_passes(2) == 3);
  parameter.grad().assign(hx::full<B, Half>({1}, 10));
  BOOST_TEST(after_passes(2) == 12);
  B::zero(parameter.grad_sink().data, sizeof(Half));
  BOOST_TEST(after_passes(2) == 2);
  parameter.zero_grad();
  BOOST_TEST(after_passes(2) == 2);

  // A pass that reads the parameter, but whose loss does not depend on it.
  tape.clear();
  tape.use(parameter);
  tape.backward(hx::sum(tape, tape.watch(one)));
  BOOST_TEST(after_passes(1) == 3);
}

BOOST_AUTO_TEST_SUITE_END()
