#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(op_values)

using B = support::Backend;
using Floats = hx::Tensor<B, float>;
using Ids = hx::Tensor<B, std::int32_t>;
using support::check_error;
using support::relative_error;
using support::values;
using List = std::vector<double>;

BOOST_AUTO_TEST_CASE(the_two_gelus_differ) {
  hx::Recorder<B> tape;
  BOOST_TEST(std::abs(hx::gelu_tanh(tape, Floats({}, {1})).item() - 0.84119199) < 2e-7);
  BOOST_TEST(std::abs(hx::gelu(tape, Floats({}, {1})).item() - 0.84134475) < 2e-7);
}

BOOST_AUTO_TEST_CASE_TEMPLATE(gelus_saturate_in_every_lane, T, support::Scalars) {
  std::vector<T> inputs;
  List outputs;
  List slopes;
  for (int i = 0; i < 103; ++i) {  // 5 and the lane count share no factor
    inputs.push_back(static_cast<T>(List{12, -12, 1e20, -1e20, 0}[i % 5]));
    outputs.push_back(std::max<double>(inputs.back(), 0));
    slopes.push_back(List{1, 0, 1, 0, 0.5}[i % 5]);
  }
  for (const bool tanh_form : {true, false}) {
    hx::Tape<B, 2> tape;
    const auto x = tape.watch(hx::Tensor<B, T>({103}, inputs));
    const auto y = tanh_form ? hx::gelu_tanh(tape, x) : hx::gelu(tape, x);
    tape.backward(hx::sum(tape, y));
    BOOST_TEST(values(y) == outputs);
    const List actual = values(x.grad());
    for (int i = 0; i < 103; ++i)
      BOOST_TEST(std::abs(actual[i] - slopes[i]) <= (i % 5 == 4 ? 2e-7 : 0));
  }
}

BOOST_AUTO_TEST_CASE(arithmetic_and_losses) {
  hx::Recorder<B> tape;
  const Floats a({2, 2}, {1, 2, 3, 4});
  const Floats b({2, 2}, {1, 0, 2, 2});
  const Floats row({2}, {10, 20});
  BOOST_TEST(values(hx::add(tape, row, a)) == (List{11, 22, 13, 24}));
  BOOST_TEST(values(hx::multiply(tape, a, row)) == (List{10, 40, 30, 80}));
  BOOST_TEST(values(hx::scale(tape, row, 0.5)) == (List{5, 10}));
  BOOST_TEST(values(hx::linear(tape, a, b, row)) == (List{11, 26, 13, 34}));
  BOOST_TEST(hx::sum(tape, a).item() == 10);
  BOOST_TEST(hx::mean(tape, a).item() == 2.5);
  BOOST_TEST(hx::squared_error(tape, a, b).item() == 9);
  BOOST_TEST(hx::mse(tape, a, b).item() == 2.25);
  BOOST_TEST(hx::rel_mse(tape, a, b).item() == 1);
  BOOST_TEST(relative_error(hx::silu(tape, row), List{9.9995460213, 19.999999959}) < 1e-6);
  BOOST_TEST(relative_error(hx::rms_norm(tape, Floats({2}, {1, 7}), row, 11),
                            List{10.0 / 6, 140.0 / 6}) < 1e-6);
  // KL(p ‖ q) for p = (¼, ¾) and q = (½, ½)
  BOOST_TEST(relative_error(hx::kl_divergence(tape, Floats({2}), Floats({2}, {0, std::log(3.0F)})),
                            List{0.25 * std::log(0.5) + 0.75 * std::log(1.5)}) < 5e-6);
}

BOOST_AUTO_TEST_CASE(bfloat16_sums_are_wide) {
  hx::Tape<B, 2> tape;
  const auto ones = hx::full<B, hx::bfloat16>({1024, 20}, 1);
  const auto row = tape.watch(hx::zeros<B, hx::bfloat16>({20}));
  const auto total = hx::sum(tape, hx::add(tape, ones, row));
  tape.backward(total);
  BOOST_TEST(total.item() == 20'480);
  BOOST_TEST(values(row.grad()) == List(20, 1024));
}

BOOST_AUTO_TEST_CASE(cross_entropy_ignores_and_survives_large_logits) {
  hx::Tape<B, 2> tape;
  const auto logits = tape.watch(Floats({3, 2}, {1e6, 1e6, NAN, 0, 0, -HUGE_VALF}));
  const auto loss = hx::cross_entropy(tape, logits, Ids({3}, {1, -100, 0}));
  tape.backward(loss);
  BOOST_TEST(relative_error(loss, List{std::log(2) / 2}) < 1e-6);
  BOOST_TEST(relative_error(logits.grad(), List{0.25, -0.25, 0, 0, 0, 0}) < 1e-6);
  BOOST_TEST(hx::cross_entropy(tape, logits, Ids({3}, {-100, -100, -100})).item() == 0);
}

BOOST_AUTO_TEST_CASE(errors_name_the_op_and_the_values) {
  hx::Recorder<B> tape;
  const Floats a({2, 3});
  const Floats b({3, 2});
  const Floats empty({0, 3});
  check_error([&] { hx::add(tape, a, b); }, {"add", "[2, 3]", "[3, 2]"});
  check_error([&] { hx::multiply(tape, a, Floats({2})); }, {"multiply", "[2, 3]", "[2]"});
  check_error([&] { hx::linear(tape, a, b); }, {"linear", "[2, 3]", "[3, 2]"});
  check_error([&] { hx::linear(tape, a, a, Floats({3})); }, {"bias", "[3]", "[2]"});
  check_error([&] { hx::rms_norm(tape, a, Floats({2})); }, {"rms_norm", "[2, 3]", "[2]"});
  check_error([&] { hx::mse(tape, a, b); }, {"mse", "[2, 3]", "[3, 2]"});
  check_error([&] { hx::mse(tape, empty, empty); }, {"mse", "empty"});
  check_error([&] { hx::mean(tape, empty); }, {"mean", "empty"});
  check_error([&] { hx::cross_entropy(tape, empty, Ids({0})); }, {"cross_entropy", "empty"});
  check_error([&] { hx::cross_entropy(tape, a, Ids({3})); }, {"[2, 3]", "[3]"});
  // A device reports a bad value at the next read.
  check_error([&] { return hx::rel_mse(tape, a, a).item(); }, {"rel_mse", "targets are zero"});
  check_error([&] { return hx::cross_entropy(tape, a, Ids({2}, {0, 3})).item(); },
              {"target 3", "position 1", "[0, 3)"});
  check_error([&] { return hx::embedding(tape, Ids({3}, {1, -100, 9}), a).to_vector(); },
              {"id -100", "position 1", "[0, 2)"});
}

BOOST_AUTO_TEST_CASE_TEMPLATE(top_k_gives_the_best_first, T, support::Scalars) {
  hx::Tape<support::Backend, 1> tape;
  const auto logits = hx::cast<T>(hx::Tensor<support::Backend, float>({1, 4}, {0, 2, 1, 2}));
  const auto best = hx::top_k(tape, logits, {.k = 3, .renormalize = false});
  BOOST_TEST(support::values(best.indices) == (std::vector<double>{1, 3, 2}));
  const double e = std::exp(1.0);
  const double total = 1 + e + 2 * e * e;
  BOOST_TEST(support::relative_error(best.weights,
                                     std::vector{e * e / total, e * e / total, e / total}) < 1e-6);
  support::check_error([&] { hx::top_k(tape, logits, {.k = 5}); }, {"k is 5", "[1, 4]"});
}

BOOST_AUTO_TEST_SUITE_END()
