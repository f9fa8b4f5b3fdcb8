// The ops that a model of one's own is put together from: values by hand, and gradients against
// finite differences. All in double, but where another type has its own formula.

#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(building_blocks)

using B = support::Backend;
using support::check_error;
using support::check_gradients;
using support::Doubles;
using support::Recorder;
using support::relative_error;
using support::values;
using support::Weights;
using Ids = hx::Tensor<B, std::int32_t>;
using List = std::vector<double>;

struct Inputs {
  hx::Rng rng{7};
  Recorder tape;
  Doubles table{{2, 3}, {1, 2, 3, 4, 5, 6}};
  Weights x = random({2, 3, 4});

  Weights random(const hx::Shape& shape) { return support::random_weights(shape, rng); }
};

BOOST_FIXTURE_TEST_CASE(sigmoid_tanh_and_relu, Inputs) {
  const Doubles in({3}, {-std::log(3.0), 0, std::log(2.0)});
  BOOST_TEST(relative_error(hx::sigmoid(tape, in), List{0.25, 0.5, 2.0 / 3}) < 1e-12);
  BOOST_TEST(relative_error(hx::tanh(tape, in), List{-0.8, 0, 0.6}) < 1e-12);
  BOOST_TEST(values(hx::relu(tape, Doubles({3}, {-HUGE_VAL, 0, 2}))) == (List{0, 0, 2}));
  check_gradients({x}, [&](Recorder& t) { return hx::sigmoid(t, x); });
  check_gradients({x}, [&](Recorder& t) { return hx::tanh(t, x); });
  check_gradients({x}, [&](Recorder& t) { return hx::relu(t, x); });
}

BOOST_FIXTURE_TEST_CASE(log_exp_and_sqrt, Inputs) {
  const Doubles in({2}, {1, 4});
  BOOST_TEST(relative_error(hx::log(tape, in), List{0, 1.3862943611198906}) < 1e-12);
  BOOST_TEST(relative_error(hx::exp(tape, in), List{2.718281828459045, 54.598150033144236}) <
             1e-12);
  BOOST_TEST(values(hx::sqrt(tape, in)) == (List{1, 2}));
  const Weights positive(table);
  check_gradients({positive}, [&](Recorder& t) { return hx::log(t, positive); });
  check_gradients({positive}, [&](Recorder& t) { return hx::sqrt(t, positive); });
  check_gradients({x}, [&](Recorder& t) { return hx::exp(t, x); });
}

BOOST_FIXTURE_TEST_CASE(divide_repeats_either_operand, Inputs) {
  const Weights whole(table);
  const Weights row(Doubles({3}, {2, -4, 6}));
  BOOST_TEST(values(hx::divide(tape, whole, row)) == (List{0.5, -0.5, 0.5, 2, -1.25, 1}));
  BOOST_TEST(values(hx::divide(tape, row, whole)) == (List{2, -2, 2, 0.5, -0.8, 1}));
  check_gradients({whole, row}, [&](Recorder& t) { return hx::divide(t, whole, row); });
  check_gradients({whole, row}, [&](Recorder& t) { return hx::divide(t, row, whole); });
}

BOOST_FIXTURE_TEST_CASE(sums_and_means_over_an_axis, Inputs) {
  BOOST_TEST(values(hx::sum(tape, table, 0)) == (List{5, 7, 9}));
  BOOST_TEST(relative_error(hx::mean(tape, table, -1), List{2, 5}) < 1e-12);
  BOOST_TEST(hx::sum(tape, x, 1).shape() == (hx::Shape{2, 4}));
  for (const hx::Index axis : {0, 1, 2}) {
    check_gradients({x}, [&](Recorder& t) { return hx::sum(t, x, axis); });
    check_gradients({x}, [&](Recorder& t) { return hx::mean(t, x, axis); });
  }
  check_error([&] { hx::sum(tape, table, 2); }, {"[2, 3]", "no axis 2"});
}

BOOST_FIXTURE_TEST_CASE(tanh_in_float_is_accurate_at_every_size, Inputs) {
  std::vector<float> in;
  for (int i = -230; i < 60; ++i)
    in.push_back(std::pow(1.1F, static_cast<float>(i)) * (i % 2 == 0 ? 1.0F : -1.0F));
  in.push_back(1e30F);
  const List out = values(hx::tanh(tape, hx::Tensor<B, float>({std::ssize(in)}, in)));
  for (std::size_t i = 0; i < in.size(); ++i)
    BOOST_TEST(std::abs(out[i] / std::tanh(double{in[i]}) - 1) < 1e-6);
}

BOOST_FIXTURE_TEST_CASE(subtract, Inputs) {
  const Doubles row({3}, {1, 1, 10});
  BOOST_TEST(values(hx::subtract(tape, table, row)) == (List{0, 1, -7, 3, 4, -4}));
  BOOST_TEST(values(hx::subtract(tape, row, table)) == (List{0, -1, 7, -3, -4, 4}));
  for (const Weights& other : {random({2, 3, 4}), random({4}), random({})}) {
    check_gradients({x, other}, [&](Recorder& t) { return hx::subtract(t, x, other); });
    check_gradients({x, other}, [&](Recorder& t) { return hx::subtract(t, other, x); });
  }
}

BOOST_FIXTURE_TEST_CASE(softmax, Inputs) {
  const Doubles logits({2, 3}, {0, std::log(3.0), -HUGE_VAL, 1e9, 1e9, 0});
  BOOST_TEST(relative_error(hx::softmax(tape, logits), List{0.25, 0.75, 0, 0.5, 0.5, 0}) < 1e-12);
  check_gradients({x}, [&](Recorder& t) { return hx::softmax(t, x); });
}

BOOST_FIXTURE_TEST_CASE(layer_norm, Inputs) {
  const Doubles in({2}, {1e9 - 3, 1e9 + 3});  // the variance is 9
  const Doubles gains({2}, {5, 10});
  BOOST_TEST(relative_error(hx::layer_norm(tape, in, gains, 16), List{-3, 6}) < 1e-12);
  BOOST_TEST(relative_error(hx::layer_norm(tape, in, gains, gains, 16), List{2, 16}) < 1e-12);
  const Weights weight = random({4});
  const Weights bias = random({4});
  check_gradients({x, weight, bias},
                  [&](Recorder& t) { return hx::layer_norm(t, x, weight, bias, 0.1); });
  check_error([&] { hx::layer_norm(tape, table, gains); }, {"layer_norm", "[2, 3]", "[2]"});
  check_error([&] { hx::layer_norm(tape, in, gains, table); }, {"bias", "[2, 3]", "[2]"});
}

BOOST_FIXTURE_TEST_CASE(scale_rows, Inputs) {
  BOOST_TEST(values(hx::scale_rows(tape, table, Doubles({2}, {2, -1}))) ==
             (List{2, 4, 6, -4, -5, -6}));
  for (const Weights& by : {random({2, 3}), random({2, 3, 1})})
    check_gradients({x, by}, [&](Recorder& t) { return hx::scale_rows(t, x, by); });
  check_error([&] { hx::scale_rows(tape, x, Doubles({3, 2})); },
              {"scale_rows", "[2, 3, 4]", "[3, 2]"});
}

BOOST_FIXTURE_TEST_CASE(concat, Inputs) {
  BOOST_TEST(values(hx::concat(tape, table, Doubles({2, 1}, {7, 8}))) ==
             (List{1, 2, 3, 7, 4, 5, 6, 8}));
  BOOST_TEST(values(hx::concat(tape, Doubles({1, 3}), table, 0)) ==
             (List{0, 0, 0, 1, 2, 3, 4, 5, 6}));
  BOOST_TEST(values(hx::concat(tape, Doubles({2, 0}), table)) == values(table));
  const Weights y = random({2, 1, 4});
  check_gradients({x, y}, [&](Recorder& t) {
    return hx::concat(t, std::vector{t.use(x), t.use(y), t.use(x)}, 1);
  });
  check_error([&] { hx::concat(tape, x, y); }, {"concat", "[2, 3, 4]", "[2, 1, 4]"});
  check_error([&] { hx::concat(tape, x, y, 3); }, {"concat", "no axis 3"});
}

BOOST_FIXTURE_TEST_CASE(transpose, Inputs) {
  BOOST_TEST(values(hx::transpose(tape, table)) == (List{1, 4, 2, 5, 3, 6}));
  const Doubles in = hx::randn<B, double>({2, 3, 4, 5, 2}, rng);
  const auto out = hx::transpose(tape, in, -2, 1);
  BOOST_TEST(out.shape() == (hx::Shape{2, 5, 4, 3, 2}));
  const List before = values(in);
  List expected(before.size());
  for (std::size_t i = 0; i < before.size(); ++i)
    expected[i / 120 * 120 + i / 2 % 5 * 24 + i / 10 % 4 * 6 + i / 40 % 3 * 2 + i % 2] = before[i];
  BOOST_TEST(values(out) == expected);
  for (const int axis : {0, 1, 2})
    check_gradients({x}, [&](Recorder& t) { return hx::transpose(t, x, 0, axis); });
  check_error([&] { hx::transpose(tape, Doubles({3})); }, {"transpose", "[3]", "no axis -2"});
}

BOOST_FIXTURE_TEST_CASE(matmul, Inputs) {
  BOOST_TEST(values(hx::matmul(tape, table, table.reshape({3, 2}))) == (List{22, 28, 49, 64}));
  BOOST_TEST(values(hx::matmul(tape, table.reshape({2, 1, 3}), table.reshape({2, 3, 1}))) ==
             (List{14, 77}));
  BOOST_TEST(values(hx::matmul(tape, Doubles({1, 0}), Doubles({0, 2}))) == (List{0, 0}));
  for (const Weights& y : {random({4, 5}), random({2, 4, 5})})
    check_gradients({x, y}, [&](Recorder& t) { return hx::matmul(t, x, y); });
  const Weights square = random({2, 3, 3});
  check_gradients({square}, [&](Recorder& t) { return hx::matmul(t, square, square); });
  check_error([&] { hx::matmul(tape, table, table); }, {"matmul", "[2, 3] and [2, 3]"});
  check_error([&] { hx::matmul(tape, x, Doubles({1, 4, 5})); }, {"matmul", "[1, 4, 5]"});
}

BOOST_FIXTURE_TEST_CASE(gather_and_scatter, Inputs) {
  const Ids at({2, 3}, {2, 0, 2, 1, 2, 0});
  BOOST_TEST(values(hx::gather(tape, table, at)) == (List{3, 1, 3, 5, 6, 4}));
  BOOST_TEST(values(hx::scatter(tape, table, at, 4)) == (List{2, 0, 4, 0, 6, 4, 5, 0}));
  const Weights wide = random({2, 5});
  const Weights few = random({2, 3});
  check_gradients({wide}, [&](Recorder& t) { return hx::gather(t, wide, at); });
  check_gradients({few}, [&](Recorder& t) { return hx::scatter(t, few, at, 5); });
  check_error([&] { return hx::scatter(tape, table, at, 2).to_vector(); }, {"index 2", "[0, 2)"});
  check_error([&] { hx::gather(tape, x, at); }, {"gather", "[2, 3, 4]", "[2, 3]"});
}

BOOST_AUTO_TEST_CASE(cast_rounds_the_value_and_passes_the_gradient_back) {
  hx::Tape<B, 3> tape;
  const auto x = tape.watch(hx::Tensor<B, float>({2}, {1.001F, -3}));
  const auto y = hx::cast<hx::bfloat16>(tape, x);
  tape.backward(hx::mean(tape, y));
  BOOST_TEST(values(y) == (List{1, -3}));
  BOOST_TEST(values(x.grad()) == (List{0.5, 0.5}));
}

BOOST_FIXTURE_TEST_CASE(routing_of_ones_own, Inputs) {
  std::vector<hx::Linear<B, double>> layers;  // expert e multiplies by e + 1, and adds e
  for (const double e : {0, 1, 2, 3})
    layers.emplace_back(Doubles({1, 1}, {e + 1}), Doubles({1}, {e}));
  const Ids choices({2, 2}, {3, 0, 0, 1});
  const hx::ExpertOrder order(tape, choices, 4);
  BOOST_TEST(order.loads() == (std::vector<hx::Index>{2, 1, 0, 1}));
  const auto rows = hx::dispatch(tape, Doubles({2, 1}, {10, 20}), order);
  BOOST_TEST(values(rows) == (List{10, 20, 20, 10}));
  const auto results = hx::grouped_linear(tape, rows, order, layers);
  BOOST_TEST(values(results) == (List{10, 20, 41, 43}));
  BOOST_TEST(values(hx::combine(tape, results, Doubles({2, 2}, {1, 2, 3, 4}), order)) ==
             (List{63, 224}));

  using Expert = hx::MoEExpert<B, double>;
  std::vector<Expert> experts;
  while (experts.size() < 4)
    experts.emplace_back(hx::MoEExpertOptions{.n_embd = 3, .hidden = 2}, rng);
  std::vector<Weights> all = support::scramble(experts, rng);
  const Weights tokens = all.emplace_back(random({2, 3}));
  const Weights weights = all.emplace_back(random({2, 2}));
  check_gradients(all, [&](Recorder& t) {
    const hx::ExpertOrder sorted(t, choices, 4);
    const auto hidden =
        hx::grouped_linear(t, hx::dispatch(t, tokens, sorted), sorted, experts, &Expert::fc1);
    return hx::combine(t, hidden, weights, sorted);
  });

  check_error([&] { hx::ExpertOrder(tape, choices, 3); }, {"index 3", "[0, 3)"});
  check_error([&] { hx::dispatch(tape, x, order); }, {"dispatch", "[2, 3, 4]", "[2, 2]"});
  check_error([&] { hx::combine(tape, rows, table, order); }, {"weights", "[2, 3]", "[2, 2]"});
  check_error([&] { hx::combine(tape, table, weights, order); }, {"rows", "[2, 3]", "[4, width]"});
  check_error([&] { hx::grouped_linear(tape, table, order, layers); }, {"[2, 3]", "[4, 1]"});
  layers[2].weight = layers[1].weight;
  check_error([&] { hx::grouped_linear(tape, rows, order, layers); }, {"1 and 2 share a weight"});
  layers.pop_back();
  check_error([&] { hx::grouped_linear(tape, rows, order, layers); }, {"3 layers", "4 experts"});
  tape.clear();
  check_error([&] { hx::dispatch(tape, tokens, order); }, {"after its tape was cleared"});
}

BOOST_AUTO_TEST_SUITE_END()
