#include "hyperexpert/ops/head_loss.hpp"

#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(head_loss)

using B = support::Backend;
using Ids = hx::Tensor<B, std::int32_t>;

BOOST_AUTO_TEST_CASE(chunks_give_the_whole_losses_and_their_gradients) {
  hx::Rng rng(1);
  const auto x = support::random_weights({5, 3}, rng);
  const auto weight = support::random_weights({4, 3}, rng);
  const auto teacher = hx::randn<B, double>({5, 3}, rng);
  const Ids targets({5}, {3, hx::ignore_index, 0, 1, 1});
  const hx::HeadLossOptions two_rows{.cap = 1.5, .chunk = 8};

  support::Recorder plain;
  const auto logits = [&](const auto& in) {
    return hx::soft_cap(plain, hx::linear(plain, in, weight), 1.5);
  };
  BOOST_TEST(support::relative_error(hx::linear_cross_entropy(plain, x, weight, targets, two_rows),
                                     hx::cross_entropy(plain, logits(x), targets)) < 1e-12);
  BOOST_TEST(support::relative_error(hx::linear_kl_divergence(plain, x, weight, teacher, two_rows),
                                     hx::kl_divergence(plain, logits(x), logits(teacher))) < 1e-12);

  support::check_gradients({x}, [&](auto& tape) { return hx::soft_cap(tape, x, 0.7); });
  support::check_gradients({x, weight}, [&](auto& tape) {
    return hx::linear_cross_entropy(tape, x, weight, targets, two_rows);
  });
  support::check_gradients({x}, [&](auto& tape) {
    return hx::linear_kl_divergence(tape, x, weight.value(), teacher, two_rows);
  });
}

BOOST_AUTO_TEST_CASE(ignored_targets_give_zero_and_wrong_ones_an_error) {
  support::Recorder tape;
  const support::Doubles x({2, 3});
  const support::Doubles weight({4, 3});
  const auto loss = [&](const Ids& targets) {
    return hx::linear_cross_entropy(tape, x, weight, targets).item();
  };
  BOOST_TEST(loss(Ids({2}, {hx::ignore_index, hx::ignore_index})) == 0);
  support::check_error([&] { loss(Ids({2}, {0, 4})); }, {"target 4", "[0, 4)"});
  support::check_error([&] { loss(Ids({3}, {0, 1, 2})); }, {"[2, 3]", "[3]"});
}

BOOST_AUTO_TEST_SUITE_END()
