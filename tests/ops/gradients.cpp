// The ops of the library's own layers against finite differences. building_blocks.cpp has the other
// public ones, and the layers' tests cover the internal ones.

#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(gradients)

using support::check_gradients;
using support::Recorder;
using support::Weights;
using Ids = hx::Tensor<support::Backend, std::int32_t>;

struct Inputs {
  hx::Rng rng{7};
  Weights x = support::random_weights({2, 3, 5}, rng);
  Weights y = support::random_weights({2, 3, 5}, rng);
  Weights row = support::random_weights({5}, rng);
};

BOOST_FIXTURE_TEST_CASE(linear, Inputs) {
  const Weights w = support::random_weights({4, 5}, rng);
  const Weights bias = support::random_weights({4}, rng);
  check_gradients({x, w}, [&](Recorder& t) { return hx::linear(t, x, w); });
  check_gradients({x, w, bias}, [&](Recorder& t) { return hx::linear(t, x, w, bias); });
  check_gradients({w}, [&](Recorder& t) { return hx::linear(t, w, w); });
}

BOOST_FIXTURE_TEST_CASE(arithmetic_with_and_without_broadcasting, Inputs) {
  const Weights scalar = support::random_weights({}, rng);
  const Weights tall = support::random_weights({70, 5}, rng);
  for (const auto& pair : {std::pair{x, y}, {x, x}, {x, row}, {row, x}, {scalar, x}, {tall, row}}) {
    const Weights& a = pair.first;
    const Weights& b = pair.second;
    check_gradients({a, b}, [&](Recorder& t) { return hx::add(t, a, b); });
    check_gradients({a, b}, [&](Recorder& t) { return hx::multiply(t, a, b); });
  }
  check_gradients({x}, [&](Recorder& t) { return hx::scale(t, x, -2.5); });
}

BOOST_FIXTURE_TEST_CASE(activations_and_norm, Inputs) {
  check_gradients({x}, [&](Recorder& t) { return hx::gelu(t, x); });
  check_gradients({x}, [&](Recorder& t) { return hx::gelu_tanh(t, x); });
  check_gradients({x}, [&](Recorder& t) { return hx::silu(t, x); });
  check_gradients({x, row}, [&](Recorder& t) { return hx::rms_norm(t, x, row, 0.1); });
}

BOOST_FIXTURE_TEST_CASE(sums_and_losses, Inputs) {
  check_gradients({x}, [&](Recorder& t) { return hx::sum(t, x); });
  check_gradients({x}, [&](Recorder& t) { return hx::mean(t, x); });
  check_gradients({x, y}, [&](Recorder& t) { return hx::squared_error(t, x, y); });
  check_gradients({x, y}, [&](Recorder& t) { return hx::mse(t, x, y); });
  check_gradients({x, y}, [&](Recorder& t) { return hx::rel_mse(t, x, y); });
  check_gradients({x}, [&](Recorder& t) { return hx::kl_divergence(t, x, y); });
}

BOOST_FIXTURE_TEST_CASE(ops_on_ids, Inputs) {
  const Weights table = support::random_weights({6, 3}, rng);
  check_gradients({table},
                  [&](Recorder& t) { return hx::embedding(t, Ids({2, 2}, {5, 0, 5, 2}), table); });
  check_gradients({x}, [&](Recorder& t) {
    return hx::cross_entropy(t, x, Ids({2, 3}, {4, 0, -100, 2, 2, 1}));
  });
}

BOOST_FIXTURE_TEST_CASE(attention_with_fewer_queries_and_repeated_inputs, Inputs) {
  const Weights last = support::random_weights({2, 2, 5}, rng);
  check_gradients({last, x, y}, [&](Recorder& t) { return hx::attention(t, last, x, y, 1); });
  check_gradients({x, y}, [&](Recorder& t) { return hx::attention(t, x, y, y, 5); });
  check_gradients({x}, [&](Recorder& t) { return hx::attention(t, x, x, x, 1); });
}

BOOST_FIXTURE_TEST_CASE(top_k, Inputs) {
  for (const hx::TopKOptions options : {hx::TopKOptions{}, {3, false, true}})
    check_gradients({x}, [&](Recorder& t) { return hx::top_k(t, x, options).weights; });
}

BOOST_FIXTURE_TEST_CASE(the_check_names_a_wrong_gradient_and_a_random_forward, Inputs) {
  const auto before = row.to_vector();
  const auto half_detached = [&](Recorder& t) { return hx::multiply(t, row, t.use(row).detach()); };
  support::check_error([&] { check_gradients({row}, half_detached); },
                       {"'0'", "[5]", "off by 0.5"});
  BOOST_TEST(row.to_vector() == before);
  const hx::Dropout<support::Backend, double> drop({}, rng);
  support::check_error([&] { check_gradients({x}, [&](Recorder& t) { return drop(t, x); }); },
                       {"different results", "set_training(false)"});
}

BOOST_AUTO_TEST_SUITE_END()
