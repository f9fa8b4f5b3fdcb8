#include "hyperexpert/micro_deepseek.hpp"

#include "support/golden.hpp"
#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(micro_deepseek)

using B = support::Backend;
using Ids = hx::Tensor<B, std::int32_t>;
using Tokens = std::vector<std::int32_t>;
using support::check_error;
using support::Golden;
using support::relative_error;
using support::tolerance;
using support::values;

template <class T>
hx::MicroDeepSeek<B, T> golden_model(bool detach = false) {
  hx::Rng rng(0);
  hx::MicroDeepSeek<B, T> model({.vocab_size = 19,
                                 .block_size = 10,
                                 .n_head = 2,
                                 .n_embd = 12,
                                 .dropout = 0,
                                 .detach_routing_weights = detach},
                                rng);
  hx::load(Golden::path("model_weights"), model);
  return model;
}

Ids random_ids(const hx::Shape& shape, hx::Rng& rng) {
  Tokens tokens(shape.size());
  for (auto& token : tokens) token = static_cast<std::int32_t>(rng.below(19));
  return {shape, tokens};
}

BOOST_AUTO_TEST_CASE_TEMPLATE(matches_pytorch, T, support::Scalars) {
  for (const bool detach : {true, false}) {
    const Golden golden(detach ? "model_detached" : "model_attached");
    const auto model = golden_model<T>(detach);
    const auto ids = golden.read<std::int32_t>("ids");
    const auto targets = golden.read<std::int32_t>("targets");
    hx::Tape<B, hx::MicroDeepSeek<B, T>::tape_nodes(2)> tape;
    const auto check_outputs = [&](const auto& out) {
      golden.check("logits", out.logits, tolerance<T>(2.5e-2));
      golden.check("loss", out.loss, tolerance<T>(2.5e-2));
      golden.check("cross_entropy", out.cross_entropy, tolerance<T>(2.5e-2));
      golden.check("router_loss", out.router_loss, tolerance<T>(2.5e-2));
    };
    check_outputs(model(ids, targets));
    const auto out = model(tape, ids, targets);
    check_outputs(out);
    tape.backward(out.loss);
    golden.check_gradients(model, tolerance<T>(6e-2));

    hx::Rng rng(0);
    const Tokens prompt = golden.read<std::int32_t>("prompt").to_vector();
    if (!std::same_as<T, hx::bfloat16>) {  // where the routing of so many tokens flips
      BOOST_TEST(model.generate(prompt, {.max_new_tokens = 16, .temperature = 0}, rng) ==
                 golden.read<std::int32_t>("greedy").to_vector());
    }
    golden.check_training(
        model, tape, [&] { return model(tape, ids, targets).loss; }, tolerance<T>(2.5e-2));
  }
}

BOOST_AUTO_TEST_CASE(generation_streams_the_tokens_of_a_full_recomputation) {
  const auto model = golden_model<float>();
  for (const hx::Index length : {1, 4, 13}) {
    hx::Rng rng(length);
    Tokens text = random_ids({length}, rng).to_vector();
    Tokens streamed = text;
    const hx::GenerateOptions options{
        .max_new_tokens = 15,
        .temperature = 2,
        .top_k = 9,
        .top_p = 0.9,
        .on_token = [&](std::int32_t token) { streamed.push_back(token); }};
    hx::Rng twin = rng;
    const Tokens generated = model.generate(text, options, twin);

    hx::Sampler sample(options);
    for (int i = 0; i < 15; ++i) {
      const hx::Index time = std::min<hx::Index>(std::ssize(text), 10);
      const auto logits =
          model(Ids({1, time}, std::span(text).last(time))).logits.reshape({time, 19});
      text.push_back(sample(logits.slice(time - 1, time).to_vector(), rng));
    }
    BOOST_TEST(generated == text);
    BOOST_TEST(streamed == text);
  }
}

BOOST_AUTO_TEST_CASE(steps_allocate_nothing_whatever_the_loads) {
  hx::Rng rng(1);
  const hx::MicroDeepSeek<B, float> model(
      {.vocab_size = 19, .block_size = 4, .n_embd = 8, .num_experts = 16}, rng);
  hx::AdamW optimizer(model);
  hx::Tape<B, hx::MicroDeepSeek<B, float>::tape_nodes(2)> tape;
  for (int step = 0; step < 5; ++step) {
    const Ids ids = random_ids({1, 3}, rng);
    const hx::Index before = hx::allocation_count();
    tape.clear();
    optimizer.zero_grad();
    tape.backward(model(tape, ids, ids).loss);
    hx::clip_grad_norm(model, 1);
    optimizer.step();
    BOOST_TEST((hx::allocation_count() == before) == (step > 0));
  }
}

BOOST_AUTO_TEST_CASE(capture_gives_each_blocks_input_and_output) {
  hx::Rng rng(2);
  const auto model = golden_model<double>();
  const Ids ids = random_ids({110, 10}, rng);  // more than one tile
  const auto layers = model.capture(ids);
  hx::Recorder<B> tape;
  for (std::size_t i = 0; i < 2; ++i) {
    const auto change = (*model.blocks[i].moe)((*model.blocks[i].ln2)(layers[i].x)).output;
    BOOST_TEST(relative_error(layers[i].y, hx::add(tape, layers[i].x, change)) < 1e-12);
  }
  BOOST_TEST(relative_error(model.blocks[1](layers[0].y).output, layers[1].y) < 1e-12);
  const auto out = model(ids);
  BOOST_TEST(relative_error(out.logits,
                            hx::linear(tape, model.ln_f(layers[1].y), model.wte.weight)) < 1e-12);
  BOOST_TEST(relative_error(out.router_loss, model(tape, ids).router_loss) < 1e-12);
  BOOST_TEST((out.loads == model(tape, ids).loads));
}

BOOST_AUTO_TEST_CASE(a_spliced_model_runs_trains_saves_and_loads) {
  using Expert = hx::GemmaHyperExpert<B, double>;
  hx::Rng rng(3);
  auto model = golden_model<double>();
  const hx::Index block = 12 + 4 * 12 + 4 * 8 * 144;
  const hx::Index teacher = 19 * 12 + 10 * 12 + 12 + 2 * (12 + 4 * 144 + block);
  BOOST_TEST(model.footprint() == teacher);
  BOOST_TEST(model.footprint_per_token() == teacher - hx::Index{2} * 2 * 8 * 144);

  Expert expert({.d = 12, .c = 2, .r = 1, .b = 2, .normalize = true}, rng);
  const auto weights = support::scramble(expert, rng);
  model.splice(0, std::move(expert));
  BOOST_TEST(model.footprint() == teacher - block + hx::expert_params(12, 2, 1, 2));
  const Ids ids = random_ids({1, 4}, rng);
  const auto layers = model.capture(ids);
  BOOST_TEST(relative_error(layers[0].y, (*model.blocks[0].expert)(layers[0].x)) < 1e-12);
  support::check_gradients(weights,
                           [&](support::Recorder& tape) { return model(tape, ids, ids).loss; });

  model.blocks[1].remove_feed_forward();
  const auto path =
      std::filesystem::temp_directory_path() / ("spliced-" + std::to_string(getpid()));
  hx::save(path, model);
  const auto loaded = hx::load_model<B, double>(path);
  std::filesystem::remove(path);
  BOOST_TEST(values(loaded(ids).logits) == values(model(ids).logits));
  BOOST_TEST((loaded.metadata() == model.metadata()));
  const hx::GenerateOptions greedy{.max_new_tokens = 5, .temperature = 0};
  BOOST_TEST(loaded.generate({1}, greedy, rng) == model.generate({1}, greedy, rng));
}

BOOST_AUTO_TEST_CASE(mistakes_are_named) {
  hx::Rng rng(4);
  auto model = golden_model<float>();
  hx::Tape<B, hx::MicroDeepSeek<B, float>::tape_nodes(1)> shallow;
  const Ids ids({2, 3});
  BOOST_TEST(model(Ids({0, 3})).logits.shape() == (hx::Shape{0, 3, 19}));
  check_error([&] { model(shallow, ids); }, {"MicroDeepSeek", "too small"});
  check_error([&] { model(Ids({1, 11})); }, {"11 tokens", "block_size is 10"});
  check_error([&] { model(Ids({3})); }, {"[3]", "[batch, time]"});
  check_error([&] { model(ids, Ids({3, 2})); }, {"[2, 3]", "[3, 2]"});
  check_error([&] { model(Ids({1, 2}, {0, 19})); }, {"id 19", "position 1", "[0, 19)"});
  check_error([&] { model.generate({}, {.max_new_tokens = 1}, rng); }, {"prompt is empty"});
  check_error([&] { model.generate({19}, {.max_new_tokens = 1}, rng); }, {"id 19"});
  check_error([&] { model.generate({1}, {.max_new_tokens = 1, .temperature = -1}, rng); },
              {"temperature", "-1"});
  const auto expert = [&](hx::Index d) {
    return hx::GemmaHyperExpert<B, float>({d, 1, 1, 1}, rng);
  };
  check_error([&] { model.splice(2, expert(12)); }, {"layer 2", "0 to 1"});
  check_error([&] { model.splice(0, expert(8)); }, {"d = 8", "12"});
  check_error([&] { hx::load_model<B, float>(Golden::path("model_weights")); },
              {"model_weights", "vocab_size", "hx::load"});
  BOOST_TEST(model.blocks[0].moe.has_value());
}

BOOST_AUTO_TEST_SUITE_END()
