// The tokens that start and end a model's texts.

#include "hyperexpert/decoder.hpp"
#include "io/files.hpp"

BOOST_AUTO_TEST_SUITE(tokens)

using B = hx::EigenCpu;
using Ids = std::vector<std::int32_t>;
using support::check_error;

BOOST_FIXTURE_TEST_CASE(each_window_has_the_start_that_its_model_needs, files::Folder) {
  hx::DecoderOptions model{.vocab_size = 10, .start_id = 2, .needs_start = true, .context = 3};
  const auto read = [&](const hx::Shape& shape, const Ids& ids) {
    hx::save_npy(folder / "ids", hx::Tensor<B, std::int32_t>(shape, ids));
    const auto windows = hx::read_ids<B>(folder / "ids", model);
    BOOST_TEST(windows.shape()[1] == 3);
    return windows.to_vector();
  };
  const Ids expected{2, 4, 5, 2, 6, 7};
  BOOST_TEST(read({5}, {4, 5, 6, 7, 8}) == expected);
  BOOST_TEST(read({5}, {2, 4, 5, 6, 7}) == expected);
  BOOST_TEST(read({4, 1}, {4, 5, 6, 7}) == expected);
  BOOST_TEST(read({2, 2}, {4, 5, 6, 7}) == expected);
  BOOST_TEST(read({2, 3}, {2, 4, 5, 6, 7, 8}) == expected);
  BOOST_TEST(read({6}, expected) == expected);
  model.needs_start = false;
  BOOST_TEST(read({4, 1}, {4, 5, 6, 7}) == (Ids{4, 5, 6}));
  BOOST_TEST(hx::read_ids<B>(folder / "ids").shape() == (hx::Shape{1, 4}));
  check_error([&] { read({2}, {4, 10}); }, {"id 10", "position 1", "tokenizer"});
}

BOOST_FIXTURE_TEST_CASE(generation_stops_at_any_end_token, files::Folder) {
  for (const char* name : {"config.json", "model.safetensors"})
    copy_file(support::data_file("fixtures/folder_0.1") / name, folder / name);
  const auto generate = [&](bool stop_at_end) {
    return hx::load_decoder<B, float>(folder).generate(
        {2, 7}, {.max_new_tokens = 4, .top_k = 1, .stop_at_end = stop_at_end}, rng);
  };
  const Ids whole = generate(true);
  BOOST_TEST_REQUIRE(whole.size() == 6U);
  put(R"({"eos_token_id": [99, )" + std::to_string(whole[2]) + "]}", "generation_config.json");
  BOOST_TEST(generate(true) == (Ids{2, 7, whole[2]}));
  BOOST_TEST(generate(false) == whole);
  put("{", "generation_config.json");
  check_error([&] { generate(true); }, {"generation_config.json", "stop_at_end"});
  BOOST_TEST(generate(false) == whole);

  const auto wrapper = hx::detail::Json::parse(R"({"model_type": "gemma3",
      "eos_token_id": [1, 106], "text_config": {"num_hidden_layers": 1, "eos_token_id": 50}})");
  BOOST_TEST(hx::detail::ModelConfig({wrapper, "config"}).decoder_options().end_ids ==
             (std::vector<hx::Index>{50, 1, 106}));
}

BOOST_AUTO_TEST_SUITE_END()
