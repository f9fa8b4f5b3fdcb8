#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(rotary_attention)

using B = support::Backend;
using hx::Index;
using support::check_error;
using support::Doubles;
using support::relative_error;
using support::values;

BOOST_AUTO_TEST_CASE(rope_turns_each_pair_by_its_position) {
  support::Recorder tape;
  const Doubles x({2, 4}, {1, 0, 0, 2, 1, 0, 0, 2});
  const auto y = hx::rope(tape, x, {.head_dim = 4, .theta = 100, .first_position = 3});
  std::vector<double> expected;
  for (const double t : {3, 4}) {
    expected.insert(expected.end(),
                    {std::cos(t), -2 * std::sin(t / 10), std::sin(t), 2 * std::cos(t / 10)});
  }
  BOOST_TEST(relative_error(y, expected) < 1e-12);
  check_error([&] { hx::rope(tape, x, {.head_dim = 3}); }, {"rope", "even", "3"});
  check_error([&] { hx::rope(tape, x, {.head_dim = 8}); }, {"rope", "[2, 4]", "8"});
  check_error([&] { hx::rope(tape, x, {.head_dim = 4, .frequencies = {1}}); },
              {"1 freq", "2 pairs"});
}

BOOST_AUTO_TEST_CASE(rope_has_its_gradient) {
  hx::Rng rng(1);
  const auto x = support::random_weights({2, 3, 8}, rng);
  support::check_gradients({x}, [&](auto& tape) {
    return hx::rope(tape, x, {.head_dim = 4, .frequencies = {0.7, 0}, .amplitude = 1.3});
  });
}

BOOST_AUTO_TEST_CASE(shared_keys_in_a_window_have_their_gradients) {
  hx::Rng rng(2);
  const auto q = support::random_weights({2, 3, 4}, rng);
  const auto k = support::random_weights({2, 4, 2}, rng);
  const auto v = support::random_weights({2, 4, 2}, rng);
  support::check_gradients({q, k, v}, [&](auto& tape) {
    return hx::attention(tape, q, k, v, {.heads = 4, .scale = 0.6, .window = 2});
  });
  support::Recorder tape;
  const Doubles three_heads({2, 4, 3});
  check_error([&] { hx::attention(tape, q, three_heads, three_heads, 4); },
              {"[2, 4, 3]", "divides"});
  check_error([&] { hx::attention(tape, q, k, v, {.heads = 4, .window = -1}); }, {"window", "-1"});
}

BOOST_AUTO_TEST_CASE(packed_examples_give_what_each_does_alone) {
  hx::Rng rng(4);
  const Index ends[] = {1, 270, 275, 280, 349, 560};  // in two rows of 280
  std::vector<std::int32_t> counted;
  for (const Index end : ends)
    for (std::int32_t position = 0; std::ssize(counted) < end;) counted.push_back(position++);
  const hx::Tensor<B, std::int32_t> positions({2, 280}, counted);
  const auto x = hx::randn<B, double>({560, 2}, rng);
  for (const Index window : {0, 7}) {
    hx::GrowingTape<B> tape;
    const auto run = [&](const Doubles& part, const hx::Positions<B>& at) {
      const auto in = tape.watch(part);
      const auto q = hx::rope(tape, in, {.head_dim = 2}, at);
      const auto y = hx::attention(tape, q, in, in, {.heads = 1, .window = window}, {}, at);
      tape.backward(hx::sum(tape, hx::multiply(tape, y, y)));
      const hx::Shape flat{part.size() / 2, 2};
      return std::pair(y.to_tensor().reshape(flat), in.grad().reshape(flat));
    };
    const auto [y, dx] = run(x.reshape({2, 280, 2}), tape.use(positions));
    Index first = 0;
    for (const Index end : ends) {
      const auto [own_y, own_dx] = run(x.slice(first, end), {});
      BOOST_TEST(relative_error(y.slice(first, end), own_y) < 1e-12);
      BOOST_TEST(relative_error(dx.slice(first, end), own_dx) < 1e-12);
      first = end;
    }
  }

  support::Recorder tape;
  const auto turn = [&](const hx::Tensor<B, std::int32_t>& at) {
    hx::rope(tape, x.slice(0, 3), {.head_dim = 2}, tape.use(at)).to_vector();
  };
  check_error([&] { turn(hx::Tensor<B, std::int32_t>({3}, {0, 1, 3})); },
              {"token 2", "position 3"});
  check_error([&] { turn(positions); }, {"[3, 2]", "[2, 280]"});
}

BOOST_AUTO_TEST_CASE(a_cache_gives_what_whole_sequences_do) {
  hx::Rng rng(3);
  for (const Index window : {0, 5}) {
    const hx::RotaryAttention<B, double> layer(
        {.n_embd = 4, .n_head = 2, .n_key_head = 1, .window = window, .deviation = 0.5}, rng);
    const auto x = hx::randn<B, double>({2, 67, 4}, rng);
    const auto part = [](const Doubles& all, Index first, Index end) {
      Doubles some({2, end - first, 4});
      for (const Index s : {0, 1}) {
        some.slice(s, s + 1)
            .reshape({end - first, 4})
            .assign(all.slice(s, s + 1).reshape({67, 4}).slice(first, end));
      }
      return some;
    };
    const Doubles whole = layer(x);
    hx::RotaryCache<B, double> cache;
    for (const Index end : {62, 63, 66, 67}) {  // the third piece outgrows the first room
      const Index first = cache.length();
      BOOST_TEST(relative_error(layer.decode(part(x, first, end), cache), part(whole, first, end)) <
                 1e-12);
    }
    check_error([&] { layer.decode(x.slice(0, 1), cache); }, {"AttentionCache", "clear"});
  }
}

BOOST_AUTO_TEST_SUITE_END()
