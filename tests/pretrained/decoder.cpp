// fixtures/folder_0.1 is a tiny Gemma 4 with experts, whose first block release 0.1 replaced by a
// narrower one. expected.safetensors has what transformers computes of it, in fp32.

#include "hyperexpert/decoder.hpp"

#include "io/files.hpp"
#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(decoder)

using B = support::Backend;
using Model = hx::Decoder<B, float>;
using support::check_error;
using support::relative_error;

struct Stored : files::Folder {
  files::Path path = support::data_file("fixtures/folder_0.1");
  hx::Safetensors expected{path / "expected.safetensors"};
  hx::Tensor<B, std::int32_t> ids = expected.read<B, std::int32_t>("ids");
};

struct Mine : hx::Layer<Mine, B, float> {
  static constexpr std::size_t tape_nodes = 1;
  hx::Linear<B, float> map;

  Mine(hx::Index d, hx::Rng& rng) : map({d, d}, rng) {}
  hx::Variable<B, float> forward(hx::Recorder<B>& tape, const hx::Variable<B, float>& x) const {
    return map.forward(tape, x, x);
  }
  void visit(auto&& member) const { member("map", map); }
};

BOOST_FIXTURE_TEST_CASE_TEMPLATE(it_computes_what_transformers_does, T, support::Scalars, Stored) {
  const auto model = hx::load_decoder<B, T>(path);
  const bool is_rounded = std::same_as<T, hx::bfloat16>;
  BOOST_TEST(relative_error(model(ids).logits, expected.read<B, float>("logits")) <
             (is_rounded ? 2.5e-2 : 1e-5));
  hx::GrowingTape<B> tape;
  tape.backward(model(tape, ids, ids).loss);
  BOOST_TEST(relative_error(model.head().grad(), expected.read<B, float>("embedding_gradient")) <
             (is_rounded ? 6e-2 : 1e-5));
}

BOOST_FIXTURE_TEST_CASE(a_cache_serves_several_sequences, Stored) {
  const Model model = hx::load_decoder<B, float>(path);
  const std::vector<std::int32_t> all = ids.to_vector();
  std::vector<std::int32_t> most(all.begin(), all.begin() + 11);
  most.insert(most.end(), all.begin() + 12, all.end() - 1);
  hx::DecoderCache<B, float> cache;
  model.next_logits(most, cache, 2);
  const auto rows = expected.read<B, float>("logits").reshape({24, 40});
  const hx::Tensor<B, float> last({2, 40},
                                  model.next_logits(std::vector{all[11], all[23]}, cache, 2));
  BOOST_TEST(relative_error(last.slice(0, 1), rows.slice(11, 12)) < 1e-5);
  BOOST_TEST(relative_error(last.slice(1, 2), rows.slice(23, 24)) < 1e-5);
}

BOOST_FIXTURE_TEST_CASE_TEMPLATE(recomputation_gives_the_same_bits, T, support::Scalars, Stored) {
  const auto gradients = [&](bool recomputes) {
    auto model = hx::load_decoder<B, T>(path);
    model.set_recompute(recomputes);
    hx::GrowingTape<B> tape;
    for (int pass = 0; pass < 2; ++pass) {
      tape.clear();
      tape.backward(model(tape, ids, ids).loss);
    }
    BOOST_TEST((tape.size() < 10U) == recomputes);
    std::vector<std::vector<double>> all;
    hx::for_each_parameter(model, [&](std::string_view, auto& parameter) {
      if (parameter.has_grad()) all.push_back(support::values(parameter.grad()));
    });
    return all;
  };
  BOOST_TEST((gradients(true) == gradients(false)));
}

BOOST_FIXTURE_TEST_CASE(packed_rows_give_the_mean_over_all_answers, Stored) {
  const Model model = hx::load_decoder<B, float>(path);
  const std::vector<std::int32_t> all = ids.to_vector();
  std::vector<std::int32_t> targets(all.rbegin(), all.rend());
  std::vector<hx::Example> examples;
  hx::GrowingTape<B> tape;
  double expected = 0;
  std::size_t first = 0;
  for (const std::size_t length : {9, 12, 3}) {
    targets[first] = targets[first + 1] = hx::ignore_index;
    const hx::Example example{std::span(all).subspan(first, length),
                              std::span(targets).subspan(first, length)};
    examples.push_back(example);
    const hx::Shape shape{1, std::ssize(example.ids)};
    const auto logits = model(tape, decltype(ids)(shape, example.ids)).logits;
    const auto loss =
        hx::scale(tape, hx::cross_entropy(tape, logits, decltype(ids)(shape, example.targets)),
                  static_cast<double>(length - 2) / 18);
    tape.backward(loss);
    expected += loss.item();
    first += length;
  }

  const Model twin = hx::load_decoder<B, float>(path);
  const auto rows = hx::pack<B>(examples, 13);
  BOOST_TEST(rows.size() == 2U);
  double total = 0;
  for (const auto& row : rows) {
    tape.backward(twin(tape, row).loss);
    total += twin(row).loss.item();
  }
  BOOST_TEST(std::abs(total / expected - 1) < 1e-5);
  BOOST_TEST(relative_error(twin.head().grad(), model.head().grad()) < 1e-5);
  check_error([&] { hx::pack<B>(examples, 11); }, {"example 1", "12 tokens", "11"});
}

BOOST_FIXTURE_TEST_CASE(a_batch_and_a_kept_cache_generate_what_a_prompt_does_alone, Stored) {
  using Tokens = std::vector<std::int32_t>;
  const Model model = hx::load_decoder<B, float>(path);
  hx::GenerateOptions options{.max_new_tokens = 30, .top_k = 1, .stop_at_end = false};
  const std::vector<Tokens> prompts{{7}, ids.to_vector(), {3, 9, 4, 4, 20}};
  const auto texts = model.generate_batch(prompts, options, rng);
  for (std::size_t i = 0; i < prompts.size(); ++i)
    BOOST_TEST(texts[i] == model.generate(prompts[i], options, rng));

  hx::KvCache<B, float> cache;
  Tokens text = prompts[1];
  for (const std::size_t dropped : {0, 0, 3, 80, 1}) {
    text.resize(text.size() - dropped);
    text.push_back(11);
    const Tokens alone = model.generate(text, options, rng);
    text = model.generate(text, options, rng, cache);
    BOOST_TEST(text == alone);
  }

  options.on_token = [](hx::Index sequence, std::int32_t /*token*/) { return sequence == 2; };
  const auto stopped = model.generate_batch(prompts, options, rng);
  BOOST_TEST(stopped[0].size() == 2U);
  BOOST_TEST(stopped[2] == texts[2]);
  options.on_token = [calls = 0](std::int32_t /*token*/) mutable { return ++calls < 3; };
  BOOST_TEST(model.generate({7}, options, rng).size() == 4U);
}

BOOST_FIXTURE_TEST_CASE(a_student_trains_in_place_and_earlier_layers_record_nothing, Stored) {
  Model model = hx::load_decoder<B, float>(path);
  const auto teacher = model.hidden(ids);
  BOOST_TEST(std::abs(model.kl_divergence(ids, teacher).item()) < 1e-6);
  hx::set_frozen(model, true);
  const Mine& mine = model.splice(1, Mine(16, rng));
  BOOST_TEST(&model.block<Mine>(1) == &mine);

  hx::SGD optimizer(model, {.lr = 0.1});
  hx::GrowingTape<B> tape;
  const auto before = model.kl_divergence(tape, ids, teacher);
  BOOST_TEST(tape.size() == 4U);  // the student, layer_scalar, the last norm and the loss
  tape.backward(before);
  optimizer.step();
  BOOST_TEST(model.kl_divergence(ids, teacher).item() < before.item());

  check_error([&] { hx::save_decoder(folder, model); }, {"layer 1", "hx::save"});
  check_error([&] { model.block(1); }, {"layer 1", "another type"});
  check_error([&] { model.capture(ids, 2); }, {"no layer 2", "0 to 1"});
  check_error([&] { model.splice(0, Mine(8, rng)); }, {"16", "8"});
  check_error([&] { model(ids.reshape({24})); }, {"[24]", "[batch, time]"});
}

BOOST_FIXTURE_TEST_CASE(it_is_saved_in_place_and_outlives_its_folder, Stored) {
  hx::save_decoder(folder / "a", hx::load_decoder<B, float>(path));
  std::ofstream(folder / "a" / "tokenizer.json") << "words";
  check_error([&] { hx::save_decoder(folder / "a", hx::load_decoder<B, float>(path)); },
              {"tokenizer.json"});
  hx::save_decoder(folder / "a", hx::load_decoder<B, float>(folder / "a"));
  const Model model = hx::load_decoder<B, float>(folder / "a");
  std::filesystem::remove_all(folder / "a");
  hx::save_decoder(folder / "b", model);
  BOOST_TEST(std::filesystem::file_size(folder / "b" / "tokenizer.json") == 5U);
  BOOST_TEST(relative_error(hx::load_decoder<B, float>(folder / "b")(ids).logits,
                            expected.read<B, float>("logits")) < 1e-5);
  check_error([&] { hx::load_decoder<B, float>(folder / "a"); }, {"not a folder"});
  check_error([&] { hx::load_decoder<B, float>(folder); }, {"config.json"});
}

BOOST_FIXTURE_TEST_CASE(a_saved_block_describes_itself, Stored) {
  const Model model = hx::load_decoder<B, float>(path);
  const auto [x, y] = model.capture(ids, 1);
  const auto file = folder / "block.safetensors";
  hx::save(file, model.block(1));
  const auto block = hx::load_block<B, float>(file);
  BOOST_TEST((block.form == model.block(1).form));
  BOOST_TEST(relative_error(block(x), y) < 1e-6);

  hx::BlockForm wrong = block.form;
  wrong.renormalize = false;
  check_error([&] { hx::load(file, hx::HyperBlock<B, float>(wrong, block.tensors())); },
              {"renormalize = true", "load_block"});

  hx::SafetensorsWriter old;  // as release 0.1 saved it
  for (const auto& [name, tensor] : block.tensors()) old.add(name, tensor);
  old.write(file);
  check_error([&] { hx::load_block<B, float>(file); }, {"no form", "teacher.form"});
  hx::load(file, block);
  BOOST_TEST(relative_error(hx::load_block<B, float>(file, block.form)(x), y) < 1e-6);
}

BOOST_FIXTURE_TEST_CASE(a_student_goes_only_into_the_layer_that_its_file_names, Stored) {
  Model model = hx::load_decoder<B, float>(path);
  const auto file = folder / "student";
  const hx::Metadata origin{{"layer", "1"}};
  hx::save(file, hx::GemmaHyperExpert<B, float>({.d = 16, .c = 2, .r = 2, .b = 3}, rng), origin);
  check_error([&] { model.splice(0, hx::load_expert<B, float>(file)); },
              {"names layer 1", "is layer 0"});
  hx::save(file, model.block(1), origin);
  check_error([&] { model.splice(0, hx::load_block<B, float>(file)); }, {"names layer 1"});
  model.splice(1, hx::load_block<B, float>(file));

  hx::save(file, Mine(16, rng), origin);
  Mine mine(16, rng);
  hx::load(file, mine);
  BOOST_TEST(mine.made_for_layer.value_or(-1) == 1);
  mine.made_for_layer.reset();
  model.splice(0, std::move(mine));
}

BOOST_AUTO_TEST_SUITE_END()
