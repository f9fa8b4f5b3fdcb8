#include "support/golden.hpp"
#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(gemma_hyper_expert)

using B = support::Backend;
using support::check_error;
using support::relative_error;
using support::tolerance;
using support::values;

template <class T>
using Expert = hx::GemmaHyperExpert<B, T>;

static_assert(hx::expert_params(2816, 9728, 4, 512) == 249'443'072);
static_assert(!std::is_copy_constructible_v<Expert<float>> &&
              std::is_move_assignable_v<Expert<float>>);

BOOST_AUTO_TEST_CASE_TEMPLATE(matches_pytorch, T, support::Scalars) {
  for (const bool normalize : {false, true}) {
    const std::string name = normalize ? "normalized" : "expert";
    const support::Golden golden(name + "_expected");
    hx::Rng rng(0);
    Expert<T> expert({.d = 12, .c = 7, .r = 3, .b = 5, .normalize = normalize}, rng);
    hx::load(support::Golden::path(name + "_weights"), expert);
    const auto x = golden.read<T>("x");
    const auto y = golden.read<T>("y");
    BOOST_TEST(expert(x).shape() == x.shape());
    golden.check("output", expert(x), tolerance<T>(1.5e-2));
    golden.check("base", expert.base(x), tolerance<T>(1.5e-2));

    hx::Tape<B, Expert<T>::tape_nodes + 1> tape;
    const auto watched = tape.watch(x);
    const auto loss = hx::rel_mse(tape, expert(tape, watched), y);
    tape.backward(loss);
    golden.check("loss", loss, tolerance<T>(1.5e-2));
    golden.check("grad.x", watched.grad(), tolerance<T>(3e-2));
    golden.check_gradients(expert, tolerance<T>(3e-2));
    golden.check_training(
        expert, tape, [&] { return hx::rel_mse(tape, expert(tape, x), y); }, tolerance<T>(1.5e-2));
  }
}

BOOST_AUTO_TEST_CASE(tied_generators_get_the_sum_of_their_gradients) {
  hx::Rng rng(2);
  Expert<double> expert({.d = 6, .c = 5, .r = 3, .b = 4}, rng);
  const auto x = hx::randn<B, double>({7, 6}, rng);
  hx::Tape<B, Expert<double>::tape_nodes + 1> tape;
  const auto gradient_with = [&](const hx::Parameter<B, double>& g_v) {
    expert.g_v.weight = g_v;
    expert.g_u.weight.zero_grad();
    tape.clear();
    tape.backward(hx::sum(tape, expert(tape, x)));
    return values(expert.g_u.weight.grad());
  };
  const hx::Parameter<B, double> apart(expert.g_u.weight.value());
  auto expected = gradient_with(apart);
  const auto of_g_v = values(apart.grad());
  for (std::size_t i = 0; i < expected.size(); ++i) expected[i] += of_g_v[i];
  BOOST_TEST(support::distance(gradient_with(expert.g_u.weight), expected) < 1e-12);
}

BOOST_AUTO_TEST_CASE_TEMPLATE(a_fresh_expert_returns_its_input, T, support::Scalars) {
  hx::Rng rng(1);
  const Expert<T> expert({.d = 33, .c = 9, .r = 2, .b = 6}, rng);
  BOOST_TEST(expert.footprint() == hx::expert_params(33, 9, 2, 6));
  for (const hx::Shape& shape : {hx::Shape{33}, {2, 3, 4, 33}, {0, 33}, {2, 0, 33}}) {
    const auto x = hx::randn<B, T>(shape, rng, 100);
    hx::Tape<B, Expert<T>::tape_nodes> tape;
    BOOST_TEST(expert(x).shape() == shape);
    BOOST_TEST(values(expert(x)) == values(x));
    BOOST_TEST(values(expert(tape, x)) == values(x));
  }
}

BOOST_AUTO_TEST_CASE(passes_the_gradient_check_with_any_part_frozen) {
  hx::Rng rng(2);
  for (const bool normalize : {false, true}) {
    Expert<double> expert({.d = 5, .c = 4, .r = 3, .b = 2, .normalize = normalize}, rng);
    if (normalize) expert.input_scale = hx::randn<B, double>({5}, rng);
    auto inputs = support::scramble(expert, rng);
    const auto x = inputs.emplace_back(support::random_weights({2, 3, 5}, rng));
    const auto forward = [&](support::Recorder& tape) { return expert(tape, x); };
    support::check_gradients(inputs, forward);
    for (auto& only : inputs) {
      for (auto& input : inputs) input.set_frozen(&input != &only);
      support::check_gradients({only}, forward);
    }
  }
}

BOOST_AUTO_TEST_CASE(tiled_inference_and_the_change_agree_with_the_taped_call) {
  hx::Rng rng(3);
  const Expert<double> expert({.d = 5, .c = 4, .r = 3, .b = 2}, rng);
  support::scramble(expert, rng);
  const auto x = hx::randn<B, double>({3, 700, 5}, rng);
  hx::Tape<B, 2 * Expert<double>::tape_nodes + 1> tape;
  BOOST_TEST(relative_error(expert(x), expert(tape, x)) < 1e-12);
  BOOST_TEST(relative_error(expert(x), hx::add(tape, x, expert.change(tape, x))) < 1e-12);
}

BOOST_AUTO_TEST_CASE_TEMPLATE(from_the_second_step_nothing_is_allocated, T, support::Scalars) {
  hx::Rng rng(4);
  const Expert<T> expert({.d = 24, .c = 10, .r = 2, .b = 8}, rng);
  hx::AdamW optimizer(expert);
  hx::Tape<B, Expert<T>::tape_nodes + 1> tape;
  const auto x = hx::randn<B, T>({40, 24}, rng);
  const auto y = hx::randn<B, T>({40, 24}, rng);
  hx::GradientNorm norm;
  const auto step = [&] {
    const hx::Index before = hx::allocation_count();
    tape.clear();
    optimizer.zero_grad();
    tape.backward(hx::rel_mse(tape, expert(tape, x), y));
    norm = hx::clip_grad_norm(expert, 1);
    optimizer.step();
    return hx::allocation_count() - before;
  };
  BOOST_TEST(step() > 0);
  for (int i = 0; i < 3; ++i) BOOST_TEST(step() == 0);
}

BOOST_AUTO_TEST_CASE(mistakes_are_named) {
  hx::Rng rng(5);
  const Expert<float> expert({.d = 12, .c = 7, .r = 3, .b = 5}, rng);
  const hx::Tensor<B, float> x({4, 6});
  hx::Tape<B, Expert<float>::tape_nodes> tape;
  check_error([&] { expert(x); }, {"GemmaHyperExpert", "[4, 6]", "12"});
  check_error([&] { expert(tape, x); }, {"GemmaHyperExpert", "[4, 6]", "12"});
  check_error([&] { Expert<float>({.d = 12, .c = 7, .r = 3, .b = -1}, rng); },
              {"b must be at least 0", "is -1"});
  check_error([&] { Expert<float>({.d = 1 << 20, .c = 1 << 20, .r = 4, .b = 1}, rng); },
              {"39582435377156 bytes"});
}

BOOST_AUTO_TEST_SUITE_END()
