#include "hyperexpert/io.hpp"
#include "hyperexpert/micro_deepseek.hpp"
#include "io/files.hpp"
#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(chunked_expert)

using namespace support;
using hx::Index;
using Expert = hx::GemmaHyperExpert<Backend, double>;
using Model = hx::MicroDeepSeek<Backend, double>;
using Ids = std::vector<std::int32_t>;
using Vector = std::vector<double>;

constexpr Index d = 6;
constexpr Index time = 9;

/// Two sequences, with boundaries (1 and 4) first, last and side by side.
Ids text() { return {0, 2, 1, 3, 3, 0, 2, 0, 4, 1, 4, 0, 2, 3, 2, 1, 0, 3}; }

std::vector<Expert> experts() {
  hx::Rng rng(1);
  std::vector<Expert> all;
  for (const Expert::Options& options : {Expert::Options{d, 4, 3, 5, false, 1},
                                         {d, 4, 3, 5, false, 4},
                                         {d, 4, 3, 5, true, 2},
                                         {d, 4, 3, 5, true, 3, {4, 1, 4}},
                                         {d, 4, 3, 5, false, 100, {1}}}) {
    Expert& expert = all.emplace_back(options, rng);
    scramble(expert, rng);
    if (expert.input_scale) expert.input_scale->assign(hx::randn<Backend, double>({d}, rng));
  }
  return all;
}

Doubles tokens() {
  hx::Rng rng(2);
  return hx::randn<Backend, double>({2, time, d}, rng);
}

Vector forward(const Expert& expert, const Doubles& x) {
  Recorder tape;
  return expert.forward(tape, tape.use(x), text()).to_vector();
}

/// weight · in + start, where start also gives the number of rows.
Vector affine(const Vector& weight, const Vector& in, Vector start) {
  for (std::size_t i = 0; i < weight.size(); ++i)
    start[i / in.size()] += weight[i] * in[i % in.size()];
  return start;
}

Vector gelu(Vector all) {
  for (double& a : all)
    a *= (1 + std::tanh(std::sqrt(2 / std::acos(-1.0)) * (a + 0.044715 * a * a * a))) / 2;
  return all;
}

/// The definition, token by token in plain loops.
Vector formula(const Expert& expert, const Doubles& x) {
  const Expert::Options& options = expert.options();
  const auto r = static_cast<std::size_t>(options.r);
  const auto layer = [](const auto& linear, const Vector& in) {
    const Vector weight = values(linear.weight);
    return affine(weight, in,
                  linear.bias ? values(*linear.bias) : Vector(weight.size() / in.size()));
  };
  const auto input = [&](Vector u) {
    if (!expert.input_scale) return u;
    const Vector scale = values(*expert.input_scale);
    double energy = 0;
    for (std::size_t i = 0; i < u.size(); ++i) energy += std::pow(u[i] *= scale[i], 2);
    for (double& value : u) value /= std::sqrt(energy / d + 1e-5);
    return u;
  };
  const auto mean = [&](Index first, Index last) {
    const Vector rows = values(x.reshape({2 * time, d}).slice(first, last + 1));
    Vector sum(d);
    for (std::size_t i = 0; i < rows.size(); ++i)
      sum[i % d] += rows[i] / static_cast<double>(last + 1 - first);
    return sum;
  };
  Vector y;
  Vector z;
  for (Index t = 0, start = 0; t < 2 * time; ++t) {
    if (t % time == 0 || t - start == options.chunk ||
        std::count(options.boundaries.begin(), options.boundaries.end(), text().at(t - 1)) > 0) {
      z = gelu(layer(expert.enc, input(mean(t % time == 0 ? t : start + 1, t))));
      start = t;
    }
    const Vector token = mean(t, t);
    const Vector h = gelu(affine(layer(expert.g_u, z), input(token), Vector(r)));
    const Vector change = affine(layer(expert.g_v, z), h,
                                 layer(expert.b_proj, gelu(layer(expert.b_fc, input(token)))));
    for (std::size_t i = 0; i < token.size(); ++i) y.push_back(token[i] + change[i]);
  }
  return y;
}

BOOST_AUTO_TEST_CASE(it_follows_the_formula) {
  const Doubles x = tokens();
  for (const Expert& expert : experts()) {
    BOOST_TEST(distance(forward(expert, x), formula(expert, x)) < 1e-12);
    if (!expert.options().boundaries.empty()) continue;
    BOOST_TEST(relative_error(expert(x), formula(expert, x)) < 1e-12);
    BOOST_TEST(expert(Doubles({2, 0, d})).size() == 0);
  }
}

BOOST_AUTO_TEST_CASE(gradients_match_finite_differences) {
  const Weights x(tokens());
  for (const Expert& expert : experts()) {
    hx::Rng rng(3);
    std::vector<Weights> inputs = scramble(expert, rng);
    inputs.push_back(x);
    check_gradients(inputs,
                    [&](Recorder& tape) { return expert.forward(tape, tape.use(x), text()); });
    hx::Tape<Backend, Expert::tape_nodes> exact;
    BOOST_CHECK_NO_THROW(expert.forward(exact, exact.use(x), text()));
  }
}

BOOST_AUTO_TEST_CASE(no_token_sees_a_later_one) {
  for (const Expert& expert : experts()) {
    const Vector before = forward(expert, tokens());
    for (Index t = 0; t < time; ++t) {
      Vector x = values(tokens());
      x.at(t * d) += 1;
      const Vector after = forward(expert, Doubles({2, time, d}, x));
      const auto same =
          std::mismatch(after.begin(), after.end(), before.begin()).first - after.begin();
      BOOST_TEST(same == t * d);
      BOOST_TEST(std::equal(after.begin() + time * d, after.end(), before.begin() + time * d));
    }
  }
}

BOOST_AUTO_TEST_CASE(decoding_in_any_pieces_equals_the_whole) {
  const Doubles x = tokens().reshape({2 * time, d});
  const Ids ids = text();
  hx::ExpertCache<Backend, double> cache;
  for (const Expert& expert : experts()) {
    for (const Index piece : {1, 2, 5, 9}) {
      Vector y;
      for (Index first = 0, end = 0; first < 2 * time; first = end) {
        if (first % time == 0) cache.clear();
        end = std::min(first + piece, first / time * time + time);
        const std::span part(ids.begin() + first, ids.begin() + end);
        for (const double value : values(expert.decode(x.slice(first, end), cache, part)))
          y.push_back(value);
      }
      BOOST_TEST(distance(y, formula(expert, x)) < 1e-12);
    }
  }
}

BOOST_AUTO_TEST_CASE(no_gradient_is_taken_through_a_cache) {
  hx::Rng rng(5);
  const Expert expert({.d = d, .c = 2, .r = 1, .b = 2, .chunk = 3}, rng);
  const Doubles x = hx::randn<Backend, double>({2, d}, rng);
  hx::ExpertCache<Backend, double> cache;
  const auto next = [&](hx::Recorder<Backend>& tape) {
    return expert.forward(tape, tape.use(x), {}, &cache);
  };
  check_gradients(scramble(expert, rng), [&](hx::Recorder<Backend>& tape) {
    cache.clear();
    return next(tape);
  });
  hx::GrowingTape<Backend> tape;
  support::check_error([&] { tape.backward(hx::sum(tape, next(tape))); },
                       {"ExpertCache", "no gradient"});
  BOOST_TEST(!expert.enc.weight.has_grad());
}

BOOST_FIXTURE_TEST_CASE(a_model_decodes_as_it_recomputes_and_survives_a_file, files::Folder) {
  constexpr Index window = 11;
  hx::Rng rng(4);
  Model built({.vocab_size = 5, .block_size = window, .n_layer = 5, .n_head = 2, .n_embd = d}, rng);
  for (Index layer = 0; Expert & expert : experts()) built.splice(layer++, std::move(expert));
  scramble(built, rng, 0.3);
  hx::save(folder / "model", built);
  const Model model = hx::load_model<Backend, double>(folder / "model");

  Ids ids{3, 1, 0};
  hx::KvCache<Backend, double> cache;
  Vector logits = model.next_logits(ids, cache);
  for (const std::int32_t next : text()) {
    const Index seen = std::min<Index>(std::ssize(ids), window);
    const hx::Tensor<Backend, std::int32_t> input({1, seen},
                                                  std::span(ids.end() - seen, ids.end()));
    const Doubles whole = built(input).logits.reshape({seen, 5});
    BOOST_TEST(relative_error(logits, whole.slice(seen - 1, seen)) < 1e-10);
    const auto last = model.capture(input).back();
    Recorder tape;
    const auto y =
        model.blocks[4].expert.value().forward(tape, tape.use(last.x), input.to_vector());
    BOOST_TEST(relative_error(last.y, y) < 1e-12);
    ids.push_back(next);
    logits = model.next_logits(std::span(ids).last(1), cache);
  }
}

BOOST_FIXTURE_TEST_CASE(a_file_fits_only_its_own_chunks, files::Folder) {
  const std::vector<Expert> all = experts();
  for (const Expert& expert : all) {
    hx::save(folder / "expert", expert);
    const Expert loaded = hx::load_expert<Backend, double>(folder / "expert");
    BOOST_TEST((loaded.options() == expert.options()));
    BOOST_TEST(forward(loaded, tokens()) == forward(expert, tokens()));
  }
  check_error([&] { hx::load(folder / "expert", all[0]); }, {"chunk_100_after_1", "load_expert"});
  check_error([&] { hx::load(folder / "expert", all[1]); }, {"chunk_100_after_1", "chunk_4"});
}

BOOST_AUTO_TEST_CASE(mistakes_are_named) {
  hx::Rng rng;
  check_error([&] { Expert({d, 1, 1, 1, false, 0}, rng); }, {"chunk", "0"});
  check_error([&] { Expert({d, 1, 1, 1, false, 1, {2}}, rng); }, {"chunk above 1"});
  check_error([&] { Expert({d, 1, 1, 1, false, 2, {2, -7}}, rng); }, {"-7"});
  check_error([&] { experts().back()(tokens()); }, {"boundaries", "18 tokens"});
  Model model({.vocab_size = 4, .block_size = 2, .n_head = 2, .n_embd = d}, rng);
  check_error([&] { model.splice(0, std::move(experts()[3])); }, {"boundary id 4", "[0, 4)"});
}

BOOST_AUTO_TEST_SUITE_END()
