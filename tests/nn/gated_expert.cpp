#include <numeric>

#include "support/golden.hpp"
#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(gated_expert)

using B = support::Backend;
using support::check_error;
using support::relative_error;
using support::tolerance;
using support::values;
constexpr auto gated = hx::GeneratorForm::gated;

template <class T>
using Expert = hx::GemmaHyperExpert<B, T>;

BOOST_AUTO_TEST_CASE_TEMPLATE(matches_pytorch_with_ties, T, support::Scalars) {
  const support::Golden golden("gated");
  hx::Tape<B, 4> tape;
  for (const hx::Index k : {1, 3, 9, 13}) {
    tape.clear();
    const auto input = [&](const char* name) { return tape.watch(golden.read<T>(name)); };
    const std::array in{input("x"), input("z"), input("u"), input("v")};
    const auto y = hx::gated_expert(tape, in[0], in[1], in[2], in[3], k);
    tape.backward(hx::sum(tape, hx::multiply(tape, y, golden.read<T>("dy"))));
    const std::string of_k = std::to_string(k) + '.';
    golden.check(of_k + "y", y, tolerance<T>(1.5e-2));
    for (std::size_t i = 0; i < in.size(); ++i)
      golden.check(of_k + 'd' + "xzuv"[i], in[i].grad(), tolerance<T>(3e-2));
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(the_lowest_index_wins_a_tie_and_a_nan_shows, T, support::Scalars) {
  const auto kept = [](const std::vector<float>& row, hx::Index k) {
    support::Recorder tape;
    const auto z = hx::cast<T>(hx::Tensor<B, float>({std::ssize(row)}, row));
    std::vector<double> result = values(hx::keep_top_k(tape, z, k));
    for (double& value : result) value = std::isnan(value) ? 99 : value;
    return result;
  };
  using Row = std::vector<double>;
  BOOST_TEST(kept({1, 2, 1, 2, 1}, 3) == (Row{1, 2, 0, 2, 0}));
  BOOST_TEST(kept({-3, -1, -2, -1}, 1) == (Row{0, -1, 0, 0}));
  BOOST_TEST(kept({-HUGE_VALF, -2, -HUGE_VALF}, 2) == (Row{-HUGE_VAL, -2, 0}));
  BOOST_TEST(kept({HUGE_VALF, 1, -NAN, NAN}, 1) == (Row{0, 0, 99, 0}));
}

BOOST_AUTO_TEST_CASE(a_nan_token_leaves_the_others_alone) {
  hx::Rng rng(1);
  for (const hx::Index k : {1, 3, 7, 8}) {
    const Expert<double> expert({.d = 5, .c = 8, .r = 2, .b = 3, .form = gated, .top_k = k}, rng);
    support::scramble(expert, rng);
    auto x = hx::randn<B, double>({7, 5}, rng);
    const auto clean = expert(x.slice(1, 7));
    x.slice(0, 1).assign(std::vector<double>(5, NAN));
    const auto y = expert(x);
    BOOST_TEST(relative_error(y.slice(1, 7), clean) < 1e-12);
    for (const double value : values(y.slice(0, 1))) BOOST_TEST(std::isnan(value));

    // The weights' gradients are not finite, so that a training loop skips the step.
    hx::Tape<B, Expert<double>::tape_nodes + 1> tape;
    const auto gradient_of = [&](const support::Doubles& tokens) {
      tape.clear();
      const auto watched = tape.watch(tokens);
      tape.backward(hx::sum(tape, expert(tape, watched)));
      return watched.grad();
    };
    const auto of_clean = gradient_of(x.slice(1, 7));
    BOOST_TEST(relative_error(gradient_of(x).slice(1, 7), of_clean) < 1e-12);
    for (const auto& weight : {expert.g_u.weight, expert.g_v.weight}) {
      const auto all = values(weight.grad());
      BOOST_TEST(std::isnan(std::accumulate(all.begin(), all.end(), 0.0)));
    }
  }
}

BOOST_AUTO_TEST_CASE(decoding_reads_only_the_chosen_codes) {
  hx::Rng rng(2);
  const Expert<double> expert({.d = 6, .c = 9, .r = 5, .form = gated, .top_k = 2}, rng);
  support::scramble(expert, rng);
  const auto x = hx::randn<B, double>({1, 6}, rng);
  const auto before = values(expert(x));
  const auto codes = values(expert.chosen_codes(x));
  BOOST_TEST(std::count(codes.begin(), codes.end(), 0.0) == 7);
  for (const auto& weight : {expert.g_u.weight, expert.g_v.weight}) {
    auto rows = values(weight);
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = codes[i / 6 % 9] == 0 ? NAN : rows[i];
    weight.value().assign(rows);
  }
  BOOST_TEST(values(expert(x)) == before);
  BOOST_TEST(hx::params_per_token(expert.options()) ==
             expert.footprint() - hx::Index{2} * 5 * 6 * 7);
}

BOOST_AUTO_TEST_CASE(both_public_ops_pass_the_gradient_check_with_any_input_frozen) {
  hx::Rng rng(3);
  const auto weights = [&](const hx::Shape& shape) { return support::random_weights(shape, rng); };
  // With d = c, the same weights fit both forms.
  std::vector in{weights({2, 4}), weights({2, 4}), weights({8, 4}), weights({8, 4}),
                 weights({2, 4})};
  for (const hx::Index k : {-1, 0, 1, 3}) {
    const auto forward = [&](support::Recorder& tape) {
      if (k < 0) return hx::generated_expert(tape, in[0], in[1], in[2], in[3]);
      return hx::gated_expert(tape, in[0], in[1], in[2], in[3], k, tape.use(in[4]));
    };
    for (auto& input : in) input.set_frozen(false);
    support::check_gradients(in, forward);
    for (std::size_t only = 0; only < 4; ++only) {
      for (auto& input : in) input.set_frozen(&input != &in[only]);
      support::check_gradients({in[only]}, forward);
    }
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(with_no_base_it_trains_in_fixed_memory, T, support::Scalars) {
  hx::Rng rng(4);
  for (const auto& [form, k] :
       {std::pair{hx::GeneratorForm::reference, 0}, {gated, 0}, {gated, 2}}) {
    const Expert<T> expert({.d = 6, .c = 8, .r = 2, .b = 0, .form = form, .top_k = k}, rng);
    BOOST_TEST(expert.footprint() == hx::expert_params(6, 8, 2, 0));
    const auto x = hx::randn<B, T>({12, 6}, rng);
    const auto y = hx::randn<B, T>({12, 6}, rng);
    BOOST_TEST(values(expert(x)) == values(x));
    BOOST_TEST(expert(x.slice(0, 0)).shape() == (hx::Shape{0, 6}));
    hx::AdamW optimizer(expert, {.lr = 0.05});
    hx::Tape<B, Expert<T>::tape_nodes + 1> tape;
    std::vector<double> losses;
    for (int step = 0; step < 4; ++step) {
      const hx::Index allocations = hx::allocation_count();
      tape.clear();
      optimizer.zero_grad();
      const auto loss = hx::rel_mse(tape, expert(tape, x), y);
      tape.backward(loss);
      optimizer.step();
      BOOST_TEST((step == 0 || hx::allocation_count() == allocations));
      losses.push_back(loss.item());
    }
    BOOST_TEST(losses.back() < losses.front());
  }
}

BOOST_AUTO_TEST_CASE(mistakes_are_named) {
  hx::Rng rng(5);
  const auto refuses = [&](const hx::GemmaHyperExpertOptions& options, std::string_view cause) {
    check_error([&] { Expert<float>(options, rng); }, {"GemmaHyperExpert", cause});
  };
  refuses({.d = 4, .c = 7, .r = 2, .form = gated, .top_k = 8}, "8, but must be from 1 to c = 7");
  refuses({.d = 4, .c = 7, .r = 2, .form = gated, .top_k = -1}, "top_k is -1");
  refuses({.d = 4, .c = 7, .r = 2, .top_k = 2}, "only the gated form");
  refuses({.d = 4, .c = 7, .r = 2, .chunk = 2, .form = gated}, "the gated form has no chunks");

  support::Recorder tape;
  const hx::Tensor<B, float> x({3, 4});
  const hx::Tensor<B, float> z({3, 5});
  const hx::Tensor<B, float> rows({10, 4});
  check_error([&] { hx::gated_expert(tape, x, rows, rows, rows); }, {"[3, 4]", "[10, 4]"});
  check_error([&] { hx::gated_expert(tape, x, z, rows, x); }, {"[r * 5, 4]"});
  check_error([&] { hx::generated_expert(tape, x, z, rows, rows); }, {"[r * 4, 5]"});
  check_error([&] { hx::keep_top_k(tape, z, 6); }, {"k is 6", "[3, 5]"});
}

BOOST_AUTO_TEST_SUITE_END()
