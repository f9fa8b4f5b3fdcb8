// Whether tensors are temporary, or share their memory, must not change a result.

#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(aliasing)

using B = support::Backend;
using Floats = hx::Tensor<B, float>;
using Value = hx::Variable<B, float>;
using hx::Index;
using support::values;

/// A seeded chain of ops on x[3, 3]. operand(tape, i) supplies the i-th of four other inputs.
template <class Operand>
Value random_chain(hx::Recorder<B>& tape, Value x, std::uint64_t seed, const Operand& operand) {
  hx::Rng rng(seed);
  for (int link = 0; link < 5; ++link) {
    const Value a = operand(tape, rng.below(4));
    const Value b = operand(tape, rng.below(4));
    switch (rng.below(4)) {
      case 0:
        x = hx::add(tape, x, hx::multiply(tape, a, b));
        break;
      case 1:
        x = hx::multiply(tape, x, hx::add(tape, a, b));
        break;
      case 2:
        x = hx::add(tape, x, hx::linear(tape, a, b));
        break;
      default:
        x = hx::add(tape, x, hx::attention(tape, a, b, rng.below(2) == 0 ? a : b, 1));
    }
  }
  return x;
}

/// Its operands are temporary tensors and parameters.
struct OfTemporaries : hx::Layer<OfTemporaries, B, float> {
  static constexpr std::size_t tape_nodes = 10;
  Floats pool;
  std::uint64_t seed = 0;

  Value forward(hx::Recorder<B>& recorder, const Value& x) const {
    return random_chain(recorder, x, seed, [&](hx::Recorder<B>& tape, Index i) {
      const auto copy = [&] { return pool.slice(i, i + 3).clone(); };
      return i % 2 == 0 ? tape.use(copy()) : tape.use(hx::Parameter(copy()));
    });
  }
};

BOOST_AUTO_TEST_CASE(temporaries_and_overlapping_slices_give_the_same_with_and_without_a_tape) {
  hx::Rng rng(1);
  OfTemporaries layer;
  for (layer.seed = 0; layer.seed < 12; ++layer.seed) {
    layer.pool = hx::randn<B, float>({6, 3}, rng);
    const Floats x = layer.pool.slice(1, 4);
    hx::GrowingTape<B> tape;
    const auto expected =
        values(random_chain(tape, tape.use(x), layer.seed,
                            [&](auto& on, Index i) { return on.use(layer.pool.slice(i, i + 3)); }));
    BOOST_TEST(values(layer(tape, x)) == expected);
    BOOST_TEST(values(layer(x)) == expected);
    hx::Recorder<B> alone;
    BOOST_TEST(values(layer(alone, x.clone())) == expected);
  }
}

BOOST_AUTO_TEST_CASE(an_input_used_twice_gets_the_gradients_of_two_copies) {
  hx::Rng rng(2);
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    const auto pool = hx::randn<B, float>({6, 3}, rng);
    const auto gradient = [&](bool copies) {
      const hx::Parameter weight(pool.slice(0, 3));
      hx::GrowingTape<B> tape;
      const Value y = random_chain(tape, tape.use(weight), seed, [&](auto& on, Index i) {
        if (i > 1) return on.use(pool.slice(i - 2, i + 1));
        return copies ? hx::scale(on, weight, 1) : on.use(weight);
      });
      tape.backward(hx::sum(tape, y));
      return weight.grad();
    };
    BOOST_TEST(support::relative_error(gradient(false), gradient(true)) < 5e-6);
  }
}

template <class T>
using Parts = std::vector<hx::Parameter<B, T>>;

template <class T>
void descend(const Parts<T>& parts, hx::Optimizer& optimizer) {
  hx::GrowingTape<B> tape;
  optimizer.zero_grad();
  for (const auto& part : parts) tape.backward(hx::sum(tape, part));
  optimizer.step();
}

/// Each step is far below a bfloat16's precision, so only the master weights can gather them.
BOOST_AUTO_TEST_CASE(bfloat16_slices_of_one_tensor_train_as_separate_tensors_do) {
  hx::Rng rng(3);
  for (int trial = 0; trial < 3; ++trial) {
    const auto whole = hx::full<B, hx::bfloat16>({12}, 1);
    Parts<hx::bfloat16> slices;
    Parts<hx::bfloat16> copies;
    for (Index first = 0, end = 0; end < 8; first = end) {
      end = first + 1 + rng.below(4);
      slices.emplace_back(whole.slice(first, end));
      copies.emplace_back(whole.slice(first, end).clone());
    }
    hx::AdamW of_slices(slices, {.lr = 5e-4});
    hx::AdamW of_copies(copies, {.lr = 5e-4});
    for (int step = 0; step < 12; ++step) {
      descend(slices, of_slices);
      descend(copies, of_copies);
      whole.slice(11, 12).assign(hx::full<B, hx::bfloat16>({1}, step));
    }
    BOOST_TEST(values(copies[0])[0] < 1);
    for (std::size_t i = 0; i < slices.size(); ++i)
      BOOST_TEST(values(slices[i]) == values(copies[i]));
  }
}

BOOST_AUTO_TEST_CASE(overlapping_parameters_both_step_or_are_refused) {
  const auto whole = hx::full<B, float>({3}, 1);
  const Parts<float> parts{hx::Parameter(whole.slice(0, 2)), hx::Parameter(whole.slice(1, 3))};
  hx::SGD optimizer(parts, {.lr = 0.25});
  descend(parts, optimizer);
  BOOST_TEST(values(whole) == (std::vector{0.75, 0.5, 0.75}));

  const auto narrow = hx::cast<hx::bfloat16>(whole);
  const Parts<hx::bfloat16> twice{hx::Parameter(narrow), hx::Parameter(narrow.slice(2, 3))};
  support::check_error([&] { return hx::AdamW(twice); }, {"'1'", "in common", "one Parameter"});
}

BOOST_AUTO_TEST_SUITE_END()
