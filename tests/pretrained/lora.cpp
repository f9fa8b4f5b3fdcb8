#include "hyperexpert/decoder.hpp"
#include "io/files.hpp"
#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(lora)

using B = support::Backend;
using support::check_error;
using support::relative_error;
using support::values;

struct Tuning : files::Folder {
  files::Path path = support::data_file("fixtures/folder_0.1");
  hx::Tensor<B, std::int32_t> ids =
      hx::Safetensors(path / "expected.safetensors").read<B, std::int32_t>("ids");
  hx::LoraOptions options{.rank = 2, .alpha = 6, .targets = {"q_proj", "o_proj", "down_proj"}};

  template <class T = float>
  hx::Decoder<B, T> adapted(hx::Weights weights = hx::Weights::stored) const {
    auto model = hx::load_decoder<B, T>(path, {weights});
    hx::Rng same(1);
    hx::add_lora(model, options, same);
    return model;
  }

  template <class T>
  double step(const hx::Decoder<B, T>& model, hx::Optimizer& optimizer, int count = 1) const {
    hx::GrowingTape<B> tape;
    optimizer.zero_grad();
    const auto loss = model(tape, ids, ids).loss;
    tape.backward(loss);
    hx::clip_grad_norm(model, 1.0);
    optimizer.step();
    return count > 1 ? step(model, optimizer, count - 1) : loss.item();
  }

  template <class T = float>
  hx::Decoder<B, T> tuned(hx::Weights weights = hx::Weights::stored) const {
    auto model = adapted<T>(weights);
    hx::AdamW optimizer(model, {.lr = 2e-2});
    const double first = step(model, optimizer);
    BOOST_TEST(step(model, optimizer, 3) < first - 0.05);
    return model;
  }

  std::vector<double> saved_values(const char* out, const std::string& part) const {
    const hx::Safetensors file(folder / out / "adapter_model.safetensors");
    const std::string name = "base_model.model.model.layers.0.self_attn.q_proj." + part + ".weight";
    BOOST_TEST(file.dtype(name) == "F32");
    return values(file.read<B, float>(name));
  }
};

BOOST_FIXTURE_TEST_CASE(new_adapters_change_nothing_and_are_all_that_trains, Tuning) {
  const auto model = adapted();
  BOOST_TEST(values(model(ids).logits) == values(hx::load_decoder<B, float>(path)(ids).logits));
  hx::for_each_parameter(model, [](std::string_view name, const auto& parameter) {
    BOOST_TEST(parameter.frozen() == (name.find(".lora_") == std::string_view::npos), name);
  });
}

BOOST_FIXTURE_TEST_CASE(a_saved_or_merged_adapter_gives_the_same_logits, Tuning) {
  auto model = tuned();
  const auto expected = model(ids).logits;
  hx::save_adapter(folder / "adapter", model);
  auto other = hx::load_decoder<B, float>(path);
  hx::load_adapter(folder / "adapter", other);
  BOOST_TEST(values(other(ids).logits) == values(expected));

  check_error([&] { hx::save_decoder(folder / "merged", model); }, {"merge_lora", "save_adapter"});
  hx::merge_lora(model);
  BOOST_TEST(!hx::has_lora(model));
  hx::save_decoder(folder / "merged", model);
  BOOST_TEST(relative_error(hx::load_decoder<B, float>(folder / "merged")(ids).logits, expected) <
             1e-5);
}

BOOST_FIXTURE_TEST_CASE(from_8_bits_it_merges_into_the_folders_own_values, Tuning) {
  auto rounded = tuned(hx::Weights::int8);
  hx::save_adapter(folder / "adapter", rounded);
  hx::merge_lora(rounded);
  BOOST_TEST(rounded.layers[0].self_attn.q_proj.weight.is_int8());
  hx::save_decoder(folder / "merged", rounded);
  const auto reread = hx::load_decoder<B, float>(folder / "merged", {hx::Weights::int8});
  BOOST_TEST(values(rounded(ids).logits) == values(reread(ids).logits));

  auto plain = hx::load_decoder<B, float>(path);
  hx::load_adapter(folder / "adapter", plain);
  hx::merge_lora(plain);
  BOOST_TEST(values(hx::load_decoder<B, float>(folder / "merged")(ids).logits) ==
             values(plain(ids).logits));
}

BOOST_FIXTURE_TEST_CASE(merging_leaves_a_shared_weight_to_its_other_holder, Tuning) {
  options.targets = {"layers.0.self_attn.q_proj", "o_proj"};
  auto model = tuned();
  model.layers[0].self_attn.o_proj.weight = model.layers[0].self_attn.q_proj.weight;
  const auto expected = model(ids).logits;
  hx::merge_lora(model);
  BOOST_TEST(relative_error(model(ids).logits, expected) < 1e-5);
}

BOOST_FIXTURE_TEST_CASE(a_bfloat16_models_adapters_keep_steps_that_rounding_would_lose, Tuning) {
  hx::save_adapter(folder / "first", tuned());
  auto model = hx::load_decoder<B, hx::bfloat16>(path);
  hx::load_adapter(folder / "first", model);
  hx::save_adapter(folder / "same", model);
  const auto first = saved_values("first", "lora_A");
  BOOST_TEST(saved_values("same", "lora_A") == first);

  hx::AdamW optimizer(model, {.lr = 1e-6, .weight_decay = 0});
  step(model, optimizer);
  hx::save_adapter(folder / "next", model);
  for (std::size_t i = 0; const double value : saved_values("next", "lora_A"))
    BOOST_TEST(std::abs(std::abs(value - first[i++]) - 1e-6) < 1e-7);
}

BOOST_FIXTURE_TEST_CASE(a_checkpoint_holds_only_adapters_and_resumes_to_the_same_bits, Tuning) {
  options.dropout = 0.2;
  const auto model = adapted<hx::bfloat16>();
  hx::AdamW optimizer(model, {.lr = 1e-2});
  step(model, optimizer, 2);
  hx::save_checkpoint(folder / "checkpoint", model, optimizer, {.step = 2});
  for (const std::string& name : hx::Safetensors(folder / "checkpoint").names()) {
    const bool is_number =
        name == "training/step" || name == "training/lr" || name.starts_with("training/dropout/");
    BOOST_TEST((is_number || name.find(".lora_") != std::string::npos), name);
  }
  const auto resumed = adapted<hx::bfloat16>();
  hx::AdamW other(resumed, {.lr = 1e-2});
  BOOST_TEST(hx::load_checkpoint(folder / "checkpoint", resumed, other).step == 2);
  BOOST_TEST(step(resumed, other, 2) == step(model, optimizer, 2));
  hx::save_adapter(folder / "one", model);
  hx::save_adapter(folder / "other", resumed);
  BOOST_TEST(saved_values("one", "lora_B") == saved_values("other", "lora_B"));
}

BOOST_FIXTURE_TEST_CASE(a_save_replaces_only_an_earlier_one_and_only_with_finite_values, Tuning) {
  const auto model = tuned();
  const files::Path out = folder / "adapter";
  hx::save_adapter(out, model);
  hx::save_adapter(out, model);
  hx::detail::write_file(out / "adapter_config.json", "{}");
  check_error([&] { hx::save_adapter(out, model); }, {"adapter_config.json", "overwrite"});
  hx::save_adapter(out, model, {.overwrite = true});

  const auto before = saved_values("adapter", "lora_B");
  const auto& b = model.layers[0].self_attn.q_proj.adapter->b;
  b.value().assign(hx::full<B, float>(b.shape(), NAN));
  check_error([&] { hx::save_adapter(out, model); }, {"q_proj.lora_B", "not finite"});
  BOOST_TEST(saved_values("adapter", "lora_B") == before);
  hx::set_frozen(model.norm, false);
  check_error([&] { hx::save_adapter(out, model); }, {"model.norm.weight", "would lose"});
}

BOOST_FIXTURE_TEST_CASE(mistakes_are_named_and_change_nothing, Tuning) {
  auto model = hx::load_decoder<B, float>(path);
  check_error([&] { hx::add_lora(model, {.targets = {"q_proj", "proj"}}, rng); },
              {"'proj'", "v_proj"});
  check_error([&] { hx::add_lora(model, {.rank = 0}, rng); }, {"rank", "0"});
  check_error([&] { hx::add_lora(model, {.alpha = 0}, rng); }, {"alpha", "0"});
  check_error([&] { hx::merge_lora(model); }, {"no adapters"});
  check_error([&] { hx::save_adapter(folder / "adapter", model); }, {"no adapters"});
  BOOST_TEST(!hx::has_lora(model));
  BOOST_TEST(!model.norm.weight.frozen());
  hx::add_lora(model, {}, rng);
  check_error([&] { hx::add_lora(model, {}, rng); }, {"already"});
}

BOOST_AUTO_TEST_SUITE_END()
