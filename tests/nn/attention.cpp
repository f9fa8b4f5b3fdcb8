#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(attention)

using B = support::Backend;
using hx::Index;
using support::check_error;
using support::relative_error;
using support::values;
using List = std::vector<double>;

/// Attention by its definition, on q [time, heads · dim], and k and v with a head for each group.
/// With `stored_out`, the gradients take dy · out from that, as a backward pass does.
struct Plain {
  List out, dq, dk, dv;

  Plain(const List& q, const List& k, const List& v, const List& dy, Index time, Index dim,
        const hx::AttentionOptions& options, const hx::detail::DropoutMask& mask,
        const List& stored_out = {})
      : out(q.size()), dq(q.size()), dk(k.size()), dv(k.size()) {
    const double scale =
        options.scale > 0 ? options.scale : 1 / std::sqrt(static_cast<double>(dim));
    const Index heads = options.heads;
    const Index group = std::ssize(q) / std::ssize(k);
    for (Index row = 0; row < heads * time; ++row) {
      const Index query = row % time;
      const auto at = [&](Index position, Index i) {
        return (position * heads + row / time) * dim + i;
      };
      const auto at_key = [&](Index position, Index i) {
        return (position * heads + row / time) / group * dim + i;
      };
      const Index first = options.window > 0 ? std::max<Index>(query + 1 - options.window, 0) : 0;
      const auto dot = [&](const List& a, const List& b, Index key) {
        double sum = 0;
        for (Index i = 0; i < dim; ++i) sum += a[at(query, i)] * b[at_key(key, i)];
        return sum;
      };
      List p(query + 1);
      double total = 0;
      for (Index key = first; key <= query; ++key)
        total += p[key] = std::exp(scale * dot(q, k, key));
      double mean = 0;
      for (Index key = first; key <= query; ++key)
        mean += p[key] / total * mask.factor<double>(row, key) * dot(dy, v, key);
      if (!stored_out.empty()) {
        mean = 0;
        for (Index i = 0; i < dim; ++i) mean += dy[at(query, i)] * stored_out[at(query, i)];
      }
      for (Index key = first; key <= query; ++key) {
        const auto kept = mask.factor<double>(row, key);
        const double d_score = scale * p[key] / total * (kept * dot(dy, v, key) - mean);
        for (Index i = 0; i < dim; ++i) {
          out[at(query, i)] += p[key] / total * kept * v[at_key(key, i)];
          dv[at_key(key, i)] += p[key] / total * kept * dy[at(query, i)];
          dq[at(query, i)] += d_score * k[at_key(key, i)];
          dk[at_key(key, i)] += d_score * q[at(query, i)];
        }
      }
    }
  }
};

BOOST_AUTO_TEST_CASE_TEMPLATE(tiles_give_the_plain_result, T, support::Scalars) {
  hx::Rng rng(1);
  const Index cases[][5] = {
      {3, 3, 3, 2, 0}, {70, 2, 2, 33, 0}, {300, 1, 1, 5, 0}, {70, 4, 2, 3, 9}, {330, 2, 1, 2, 260}};
  for (const auto& [time, heads, key_heads, dim, window] : cases) {
    const hx::AttentionOptions options{heads, window > 0 ? 0.9 : 0, window};
    for (const auto mask : {hx::detail::DropoutMask{}, {7, 1 << 28, 4.0 / 3}}) {
      hx::Tape<B, 3> tape;
      const auto draw = [&](const hx::Shape& shape) {
        return tape.watch(hx::randn<B, T>(shape, rng));
      };
      const auto q = draw({time, heads * dim});
      const auto k = draw({time, key_heads * dim});
      const auto v = draw(k.shape());
      const auto dy = draw(q.shape()).detach();
      const auto y = hx::attention(tape, q, k, v, options, mask);
      tape.backward(hx::sum(tape, hx::multiply(tape, y, dy)));
      const Plain plain(values(q), values(k), values(v), values(dy), time, dim, options, mask);
      const double limit = support::tolerance<T>(2.5e-2);
      BOOST_TEST(relative_error(y, plain.out) < limit);
      // With three keys, dy · v and dy · out nearly cancel in dq, so that rounding out to bf16
      // alone moves it by more than the limit. The CPU, which reads out, is held to that one.
      const List dq = B::is_host && time == 3 && std::same_as<T, hx::bfloat16>
                          ? Plain(values(q), values(k), values(v), values(dy), time, dim, options,
                                  mask, values(y))
                                .dq
                          : plain.dq;
      BOOST_TEST(relative_error(q.grad(), dq) < limit);
      BOOST_TEST(relative_error(k.grad(), plain.dk) < limit);
      BOOST_TEST(relative_error(v.grad(), plain.dv) < limit);
    }
  }
}

BOOST_AUTO_TEST_CASE(very_low_scores_still_share_the_weight) {
  hx::Tape<B, 1> tape;
  const auto column = [&](float a, float b, float c) {
    return tape.use(hx::Tensor<B, float>({3, 1}, {a, b, c}));
  };
  const auto y =
      hx::attention(tape, column(1, 1, 1), column(-1e5, -1e5, 0), column(2, 4, 100), 1, {});
  BOOST_TEST(values(y) == (List{2, 3, 100}));
}

BOOST_AUTO_TEST_CASE(the_layer_passes_the_gradient_check_with_dropout) {
  hx::Rng rng(2);
  hx::CausalSelfAttention<B, double> layer({.n_embd = 4, .n_head = 2, .block_size = 5}, rng);
  auto inputs = support::scramble(layer, rng);
  const auto x = inputs.emplace_back(support::random_weights({2, 5, 4}, rng));
  support::check_gradients(inputs, [&](support::Recorder& tape) {
    hx::Rng same(3);
    layer.attn_drop = hx::Dropout<B, double>({.p = 0.3}, same);
    layer.resid_drop = hx::Dropout<B, double>({.p = 0.3}, same);
    return layer(tape, x);
  });
}

BOOST_AUTO_TEST_CASE(dropout_drops_its_share_anew_and_only_in_training) {
  hx::Rng rng(4);
  const hx::Dropout<B, float> drop({.p = 0.25}, rng);
  const auto ones = hx::full<B, float>({100, 100}, 1);
  hx::Tape<B, 1> tape;
  const List first = values(drop(tape, ones));
  const List second = values(drop(tape, ones));
  int dropped = 0;
  int in_both_calls = 0;
  int with_the_row_below = 0;
  for (std::size_t i = 0; i < first.size(); ++i) {
    dropped += first[i] == 0 ? 1 : 0;
    in_both_calls += first[i] + second[i] == 0 ? 1 : 0;
    with_the_row_below += first[i] + first[(i + 100) % first.size()] == 0 ? 1 : 0;
  }
  BOOST_TEST(std::abs(dropped - 2500) < 170);  // four standard deviations
  BOOST_TEST(std::abs(in_both_calls - 625) < 100);
  BOOST_TEST(std::abs(with_the_row_below - 625) < 120);
  BOOST_TEST(*std::max_element(first.begin(), first.end()) == 4.0F / 3);

  BOOST_TEST(values(hx::Dropout<B, float>({.p = 1}, rng)(tape, ones)) == List(10'000, 0));
  BOOST_TEST(values(drop(ones)) == values(ones));
  tape.set_training(false);
  BOOST_TEST(values(drop(tape, ones)) == values(ones));
}

BOOST_AUTO_TEST_CASE(a_cache_decodes_as_the_whole_and_passes_no_gradient) {
  hx::Rng rng(6);
  const hx::CausalSelfAttention<B, double> layer({.n_embd = 4, .n_head = 2, .block_size = 5}, rng);
  const auto inputs = support::scramble(layer, rng);
  const auto x = hx::randn<B, double>({5, 4}, rng);
  hx::AttentionCache<B, double> cache;
  for (const Index end : {2, 3, 5}) {
    const Index first = cache.length();
    BOOST_TEST(relative_error(layer.decode(x.slice(first, end), cache),
                              layer(x).slice(first, end)) < 1e-12);
  }
  check_error([&] { layer.decode(x.slice(0, 1), cache); }, {"6 tokens", "block_size is 5"});
  BOOST_TEST(cache.rewind(4));
  check_error([&] { layer.decode(x.reshape({5, 1, 4}), cache); }, {"[5, 1, 4]", "cannot follow"});

  const auto next = [&](support::Recorder& tape) {
    return layer.forward(tape, tape.use(x.slice(0, 2)), &cache);
  };
  support::check_gradients(inputs, [&](support::Recorder& tape) {
    cache.clear();
    return next(tape);
  });
  hx::GrowingTape<B> tape;
  check_error([&] { tape.backward(hx::sum(tape, next(tape))); }, {"AttentionCache", "no gradient"});
  const hx::CausalSelfAttention<B, double> other({.n_embd = 4, .n_head = 2, .block_size = 9}, rng);
  check_error([&] { other.decode(x, cache); }, {"another layer's"});
}

BOOST_AUTO_TEST_CASE(a_cache_serves_attention_of_ones_own) {
  hx::Rng rng(7);
  const auto x = hx::randn<B, double>({5, 4}, rng);
  support::Recorder tape;
  hx::AttentionCache<B, double> cache;
  for (const Index end : {2, 5}) {
    const auto next = tape.use(x.slice(cache.length(), end));
    const auto [keys, doubled] = cache.append(tape, next, hx::add(tape, next, next), 5);
    BOOST_TEST(values(keys) == values(x.slice(0, end)));
    BOOST_TEST(values(doubled) == values(hx::scale(tape, keys, 2)));
  }
  const auto several = tape.use(x.reshape({5, 1, 4}));
  check_error([&] { cache.append(tape, several, several, 5); }, {"[5, 1, 4]", "one sequence"});
}

BOOST_AUTO_TEST_CASE(the_ops_shapes_are_checked) {
  hx::Tape<B, 1> tape;
  const auto attend = [&](const hx::Shape& q, const hx::Shape& k, const hx::Shape& v, Index heads) {
    using Floats = hx::Tensor<B, float>;
    hx::attention(tape, Floats(q), Floats(k), Floats(v), heads);
  };
  check_error([&] { attend({3, 4}, {2, 4}, {2, 4}, 1); }, {"[3, 4]", "queries <= keys"});
  check_error([&] { attend({2, 4}, {2, 4}, {2, 2}, 1); }, {"[2, 2]"});
  check_error([&] { attend({2, 2, 4}, {1, 2, 4}, {1, 2, 4}, 1); }, {"[2, 2, 4]"});
  check_error([&] { attend({4}, {4}, {4}, 1); }, {"[4]"});
  check_error([&] { attend({2, 4}, {2, 4}, {2, 4}, 3); }, {"4", "3 heads"});
  check_error([&] { attend({2, 4}, {2, 4}, {2, 4}, 0); }, {"0 heads"});
}

BOOST_AUTO_TEST_CASE(mistakes_are_named) {
  using Layer = hx::CausalSelfAttention<B, float>;
  hx::Rng rng(5);
  const Layer layer({.n_embd = 4, .n_head = 2, .block_size = 5}, rng);
  check_error([&] { layer(hx::Tensor<B, float>({1, 6, 4})); }, {"6 tokens", "block_size is 5"});
  check_error([&] { layer(hx::Tensor<B, float>({4})); }, {"[4]", "time"});
  check_error([&] { Layer({.n_embd = 10, .n_head = 4, .block_size = 5}, rng); },
              {"10", "4", "divide"});
  check_error([&] { hx::Dropout<B, float>({.p = 1.5}, rng); }, {"1.5"});
}

BOOST_AUTO_TEST_SUITE_END()
