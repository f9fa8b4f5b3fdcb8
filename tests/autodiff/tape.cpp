#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(tape)

using B = support::Backend;
using Floats = hx::Tensor<B, float>;
using Weights = hx::Parameter<B, float>;
using support::check_error;
using support::values;
using List = std::vector<double>;

BOOST_AUTO_TEST_CASE(gradients_are_assigned_and_then_added) {
  Weights w(Floats({2}, {3, 4}));
  hx::Tape<B, 2> tape;
  const auto loss = hx::sum(tape, hx::multiply(tape, w, w));
  BOOST_TEST(!w.has_grad());
  check_error([&] { return w.grad(); }, {"no gradient"});
  tape.backward(loss);
  BOOST_TEST(values(w.grad()) == (List{6, 8}));
  tape.backward(loss);
  BOOST_TEST(values(w.grad()) == (List{12, 16}));

  w.grad().assign(hx::full<B, float>({2}, NAN));
  w.zero_grad();
  tape.backward(loss);
  BOOST_TEST(values(w.grad()) == (List{6, 8}));
}

BOOST_AUTO_TEST_CASE(only_what_is_needed_is_recorded) {
  Weights frozen(Floats({2}, {3, 4}));
  frozen.set_frozen(true);
  hx::Tape<B, 2> tape;
  const auto constant = hx::scale(tape, frozen, 2);
  BOOST_TEST(tape.size() == 0U);
  check_error([&] { tape.backward(hx::sum(tape, constant)); }, {"nothing that needs a gradient"});

  const auto x = tape.watch(Floats({2}, {1, 1}));
  tape.backward(hx::sum(tape, hx::multiply(tape, x, constant)));
  BOOST_TEST(values(x.grad()) == (List{6, 8}));
  BOOST_TEST(!frozen.has_grad());
}

BOOST_AUTO_TEST_CASE(temporaries_stay_alive) {
  const Weights w(Floats({2}, {1, 1}));
  hx::Tape<B, 3> tape;
  const auto y = hx::multiply(tape, w, Floats({2}, {5, 6}));
  const auto loss = hx::sum(tape, hx::add(tape, y, Weights(Floats({2}))));
  const Floats would_reuse_the_memory({2}, {0, 0});
  tape.backward(loss);
  BOOST_TEST(values(w.grad()) == (List{5, 6}));
}

BOOST_AUTO_TEST_CASE(misuse_is_an_error) {
  const Weights w(Floats({2}, {3, 4}));
  hx::Tape<B, 2> tape;
  const auto y = hx::scale(tape, w, 2);
  const auto loss = hx::sum(tape, y);
  check_error([&] { hx::gelu(tape, y); }, {"gelu", "too small", "holds 2 nodes"});
  check_error([&] { tape.backward(y); }, {"[2]", "one element"});

  hx::Variable<B, float> outlives_its_tape;
  {
    hx::Tape<B, 1> other;
    check_error([&] { hx::sum(other, y); }, {"another tape"});
    outlives_its_tape = hx::sum(other, w);
  }
  check_error([&] { return outlives_its_tape.item(); }, {"cleared"});

  w.value().assign(Floats({2}));
  check_error([&] { tape.backward(loss); }, {"[2]", "has changed"});
  tape.clear();
  check_error([&] { return loss.item(); }, {"cleared"});
  check_error([&] { hx::sum(tape, y); }, {"cleared"});
}

BOOST_AUTO_TEST_CASE(a_growing_tape_takes_any_depth) {
  const Weights w(Floats({1}, {2}));
  hx::GrowingTape<B> tape;
  for (const std::size_t depth : {1, 300, 7}) {
    tape.clear();
    hx::Variable<B, float> y = tape.watch(Floats({1}, {1}));
    const auto x = y;
    for (std::size_t i = 0; i < depth; ++i) y = hx::add(tape, y, hx::multiply(tape, w, x));
    tape.backward(y);
    BOOST_TEST(tape.size() == 2 * depth);
    BOOST_TEST(x.grad().item() == static_cast<float>(2 * depth + 1));
  }
}

struct Pair {
  std::vector<hx::Linear<B, float>> layers;
  Weights shared;
  Floats buffer;

  void visit(auto&& member) const {
    member("layers", layers);
    member("shared", shared);
    member("buffer", buffer);
  }
};

BOOST_AUTO_TEST_CASE(a_users_struct_is_a_module_and_shared_weights_count_once) {
  hx::Rng rng(1);
  std::vector<hx::Linear<B, float>> layers;
  layers.emplace_back(hx::LinearOptions{2, 3}, rng);
  layers.emplace_back(hx::LinearOptions{3, 2, false}, rng);
  const Weights shared = layers[1].weight;
  const Pair pair{std::move(layers), shared, Floats({5})};

  std::string names;
  hx::for_each_parameter(pair,
                         [&](std::string_view name, auto&) { names.append(name).append(" "); });
  BOOST_TEST(names == "layers.0.weight layers.0.bias layers.1.weight ");
  BOOST_TEST(hx::count_parameters(pair) == 15);
}

BOOST_AUTO_TEST_SUITE_END()
