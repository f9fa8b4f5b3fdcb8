// tests/fixtures/ holds a file of each stored format, which every later release must open. Never
// rewrite one: a new format version gets a new folder, from `test_methods
// --run_test=fixtures/write`.

#include "io/files.hpp"

BOOST_AUTO_TEST_SUITE(fixtures)

using namespace files;

constexpr Model::Options small_model{
    .vocab_size = 5, .block_size = 3, .n_layer = 1, .n_head = 2, .n_embd = 4, .num_experts = 2};

/// Gives each parameter values that follow from its name, and are exact in every type.
template <class M>
M patterned(M module) {
  hx::for_each_parameter(module, [](std::string_view name, const auto& parameter) {
    std::size_t next = 0;
    for (const char letter : name) next = next * 31 + static_cast<unsigned char>(letter);
    auto tensor = parameter.value();
    for (float& value : tensor.mutable_span()) value = static_cast<float>(next++ % 127) / 64 - 1;
  });
  return module;
}

Expert expert(bool normalize) {
  hx::Rng rng;
  Expert made({.d = 4, .c = 3, .r = 2, .b = 5, .normalize = normalize}, rng);
  if (normalize) made.input_scale = hx::Tensor<B, float>({4}, {1, 2, 0.5, 4});
  return patterned(std::move(made));
}

Expert chunked() {
  hx::Rng rng;
  return patterned(
      Expert({.d = 4, .c = 3, .r = 2, .b = 5, .chunk = 3, .boundaries = {0, 12}}, rng));
}

hx::Tensor<B, float> array() { return {{2, 3}, {1, -2, 0.5, 4, 5, 6}}; }

BOOST_AUTO_TEST_CASE(write, *boost::unit_test::disabled()) {
  const Path folder =
      support::data_file(hx::detail::concat("fixtures/v", hx::detail::format_version));
  BOOST_TEST_REQUIRE(std::filesystem::create_directories(folder));
  hx::Rng rng;
  hx::save(folder / "expert.safetensors", expert(false));
  hx::save(folder / "normalized.safetensors", expert(true));
  hx::save(folder / "chunked.safetensors", chunked());
  hx::save(folder / "model.safetensors", patterned(Model(small_model, rng)));
  hx::save_npy(folder / "array.npy", array());
  Run<hx::bfloat16> run(1);
  run.train(0, 3);
  hx::save_checkpoint(folder / "checkpoint.safetensors", run, run.optimizer,
                      {3, {{"cache", "é"}}, {{"epoch", "1"}}});
  run.train(3, 6);
  hx::save(folder / "three_steps_later.safetensors", run);
}

BOOST_AUTO_TEST_CASE(version_1_opens) {
  const Path folder = support::data_file("fixtures/v1");
  const auto plain = hx::load_expert<B, float>(folder / "expert.safetensors");
  const auto normalized = hx::load_expert<B, float>(folder / "normalized.safetensors");
  BOOST_TEST((plain.options() == expert(false).options()));
  BOOST_TEST((weights(plain) == weights(expert(false))));
  BOOST_TEST((weights(normalized) == weights(expert(true))));
  BOOST_TEST((normalized.input_scale.value().to_vector() == expert(true).input_scale->to_vector()));
  const auto by_chunk = hx::load_expert<B, float>(folder / "chunked.safetensors");
  BOOST_TEST((by_chunk.options() == chunked().options()));
  BOOST_TEST((weights(by_chunk) == weights(chunked())));
  BOOST_TEST((hx::Npy(folder / "array.npy").read<B, float>().to_vector() == array().to_vector()));

  hx::Rng rng;
  const Model model(small_model, rng);
  hx::load(folder / "model.safetensors", model);
  BOOST_TEST((weights(model) == weights(patterned(Model(small_model, rng)))));

  Run<hx::bfloat16> run(2);
  const hx::TrainingState state =
      hx::load_checkpoint(folder / "checkpoint.safetensors", run, run.optimizer, {{"cache", "é"}});
  BOOST_TEST(state.step == 3);
  BOOST_TEST(state.progress.at("epoch") == "1");
  run.train(3, 6);
  const Run<hx::bfloat16> later(3);
  hx::load(folder / "three_steps_later.safetensors", later);
  BOOST_TEST(support::distance(weights(run), weights(later)) < 1e-2);  // other CPUs round otherwise
}

// PyTorch wrote this one, and its output beside it.
BOOST_AUTO_TEST_CASE(a_gated_expert_opens_as_itself_and_as_nothing_else) {
  const Path path = support::data_file("fixtures/v1/gated.safetensors");
  const hx::Safetensors expected(support::data_file("fixtures/v1/gated_output.safetensors"));
  auto loaded = hx::load_expert<B, float>(path);
  BOOST_TEST(support::relative_error(loaded(expected.read<B, float>("x")),
                                     expected.read<B, float>("y")) < 5e-6);
  loaded.set_top_k(3);
  support::check_error([&] { hx::load(path, loaded); }, {"top_k_2", "top_k_3", "load_expert"});
  hx::Rng rng;
  const Expert reference({.d = 6, .c = 8, .r = 2, .b = 3, .normalize = true}, rng);
  support::check_error([&] { hx::load(path, reference); }, {"gated_u.weight", "is gated"});
}

BOOST_AUTO_TEST_SUITE_END()
