#include "io/files.hpp"

BOOST_FIXTURE_TEST_SUITE(weight_files, files::Folder)

using namespace files;
using support::check_error;
using support::data_file;
using support::values;

Path golden(const std::string& name) {
  return data_file("golden/" + name + "_weights.safetensors");
}

void check_same_tensors(const Path& actual, const Path& expected) {
  const Tensors ours = read_all(actual);
  const Tensors theirs = read_all(expected);
  BOOST_TEST(ours.size() == theirs.size());
  for (const auto& [name, tensor] : theirs) {
    BOOST_TEST_REQUIRE(ours.contains(name), name);
    BOOST_TEST(ours.at(name).shape() == tensor.shape());
    BOOST_TEST((values(ours.at(name)) == values(tensor)), name);
  }
}

BOOST_AUTO_TEST_CASE(files_from_pytorch_are_written_back_unchanged) {
  for (const char* name : {"expert", "normalized"}) {
    hx::save(folder / "file", hx::load_expert<B, double>(golden(name)), {{"layer", "3"}});
    check_same_tensors(folder / "file", golden(name));
    const hx::Safetensors saved(folder / "file");
    BOOST_TEST(saved.dtype("enc.bias") == "F64");
    const hx::Metadata expected{{"format", "pt"}, {"format_version", "1"},
                                {"layer", "3"},   {"d", "12"},
                                {"c", "7"},       {"r", "3"},
                                {"b", "5"}};
    BOOST_TEST((saved.metadata() == expected));
  }
  const Model model(golden_model, rng);
  hx::load(golden("model"), model);
  hx::save(folder / "file", model);
  check_same_tensors(folder / "file", golden("model"));
}

BOOST_AUTO_TEST_CASE(wrapped_sharded_and_mixed_files_load_as_the_clean_one) {
  const auto expected = weights(hx::load_expert<B, float>(golden("expert")));
  const auto check = [&](const Path& path) {
    BOOST_TEST((weights(hx::load_expert<B, float>(path)) == expected), path);
  };
  for (const std::string prefix :
       {"module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod."}) {
    hx::SafetensorsWriter writer;
    for (const auto& [name, tensor] : read_all(golden("expert"))) writer.add(prefix + name, tensor);
    writer.add("position_ids", hx::Tensor<B, std::int64_t>({3}));
    writer.write(folder / prefix);
    check(folder / prefix);
  }

  std::map<std::string, Tensors> shards;
  hx::detail::Json index{{"metadata", {{"total_size", 1}}}};
  for (const auto& [name, tensor] : read_all(golden("expert"))) {
    const std::string shard = "part " + name.substr(0, 1) + ".safetensors";
    shards[shard][name] = tensor;
    index["weight_map"][name] = shard;
  }
  for (const auto& [name, tensors] : shards) write_all(folder / name, tensors);
  check(put(index.dump(), "index.json"));
  check(put("\xef\xbb\xbf\r\n" + index.dump(2) + "\r\n", "index.json"));
  std::filesystem::remove(folder / "part g.safetensors");
  check_error([&] { check(folder / "index.json"); }, {"part g.safetensors", "No such file"});
}

BOOST_AUTO_TEST_CASE(a_tied_weight_has_either_name_and_the_mask_is_optional) {
  const Model clean(golden_model, rng);
  hx::load(golden("model"), clean);
  const auto check = [&](const Tensors& tensors) {
    const Model model(golden_model, rng);
    hx::load(write_all(folder / "file", tensors), model);
    BOOST_TEST((weights(model) == weights(clean)));
  };
  Tensors tensors = read_all(golden("model"));
  BOOST_TEST(tensors.erase("blocks.1.attn.mask") == 1U);
  tensors["wte.weight"] = tensors["lm_head.weight"].clone();
  check(tensors);
  tensors["lm_head.weight"].mutable_data()[227] += 1;
  check_error([&] { check(tensors); }, {"'lm_head.weight'", "'wte.weight'", "differ"});
  tensors.erase("lm_head.weight");
  check(tensors);
}

BOOST_AUTO_TEST_CASE(a_module_loads_from_under_a_name_in_shards) {
  const auto expected = weights(hx::load_expert<B, float>(golden("expert")));
  std::map<std::string, Tensors> shards;
  hx::detail::Json index;
  for (const auto& [name, tensor] : read_all(golden("expert"))) {
    for (const std::string layer : {"layers.1.", "layers.10."}) {
      shards[name.substr(0, 1)][layer + name] =
          layer == "layers.1." ? tensor : hx::zeros<B, float>({1});
      index["weight_map"][layer + name] = name.substr(0, 1);
    }
  }
  for (const auto& [name, tensors] : shards) write_all(folder / name, tensors);
  const Path path = put(index.dump(), "index.json");
  for (const char* prefix : {"layers.1", "layers.1."}) {
    const Expert expert(golden_expert, rng);
    hx::load(path, expert, prefix);
    BOOST_TEST((weights(expert) == expected));
  }
  BOOST_TEST((weights(hx::load_expert<B, float>(path, "layers.1")) == expected));
  const Expert expert(golden_expert, rng);
  check_error([&] { hx::load(path, expert, "layers.2"); }, {"'layers.2.'", "'layers.1.b_fc.bias'"});
  check_error([&] { hx::load(path, expert, "layers"); },
              {"under 'layers'", "missing: 'enc.weight'"});
}

BOOST_AUTO_TEST_CASE(a_model_with_weights_missing_is_refused) {
  Model model(golden_model, rng);
  model.blocks[0].remove_feed_forward();
  hx::save(folder / "whole", model);
  hx::Metadata metadata = hx::Safetensors(folder / "whole").metadata();
  Tensors tensors = read_all(folder / "whole");
  const auto open = [&] {
    return hx::load_model<B, float>(write_all(folder / "file", tensors, metadata));
  };
  metadata["n_layer"] = "3";
  check_error(open, {"missing: 'blocks.2.ln1.weight'"});
  metadata["n_layer"] = "2";
  std::erase_if(tensors, [](const auto& entry) {
    return entry.first.starts_with("blocks.1.moe") || entry.first.starts_with("blocks.1.ln2");
  });
  check_error(open, {"missing: 'blocks.1.ln2.weight'"});
  metadata.erase("has_feed_forward");  // as the first release wrote a model with both removed
  BOOST_TEST(!open().blocks[1].moe);
}

struct Sharing {
  hx::Parameter<B, float> weight;

  void visit(auto&& member) const {
    member("module.first", weight);
    member("second", weight);
  }
};

BOOST_AUTO_TEST_CASE(a_shared_parameter_is_saved_once) {
  const Sharing sharing{hx::Parameter(hx::full<B, float>({}, 1))};
  hx::save(folder / "file", sharing);
  BOOST_TEST(
      (hx::Safetensors(folder / "file").names() == std::vector<std::string>{"module.first"}));
  for (const char* name : {"module.first", "module.module.first", "second"}) {
    const auto value = hx::randn<B, float>({}, rng);
    hx::load(write_all(folder / "file", {{name, value}}), sharing);
    BOOST_TEST(sharing.weight.value().item() == value.item());
  }
}

BOOST_AUTO_TEST_CASE(a_refused_file_leaves_the_model_as_it_was) {
  const Expert expert(golden_expert, rng);
  const auto before = weights(expert);
  const auto refuse = [&](const Path& path, std::initializer_list<std::string_view> parts) {
    check_error([&] { hx::load(path, expert); }, parts);
    BOOST_TEST((weights(expert) == before));
  };
  const auto changed = [&](const std::string& name, const std::optional<hx::Shape>& shape) {
    Tensors tensors = read_all(golden("expert"));
    tensors.erase(name);
    if (shape) tensors[name] = hx::Tensor<B, float>(*shape);
    return write_all(folder / "file", tensors);
  };
  refuse(changed("b_proj.bias", std::nullopt), {"missing: 'b_proj.bias'", folder.string()});
  check_error([&] { hx::load_expert<B, float>(folder / "file"); }, {"'b_proj.bias' is missing"});
  refuse(changed("gate.weight", hx::Shape{2}), {"unexpected: 'gate.weight'"});
  refuse(changed("module.enc.bias", hx::Shape{7}), {"are both", "'enc.bias'"});
  refuse(changed("b_proj.bias", hx::Shape{13}), {"'b_proj.bias'", "[13]", "[12]"});
  refuse(changed("g_v.weight", hx::Shape{7, 36}), {"'g_v.weight'", "[7, 36]", "transposed"});
  check_error([&] { hx::load_expert<B, float>(changed("enc.weight", hx::Shape{12, 7})); },
              {"'enc.weight'", "transposed"});
  refuse(golden("normalized"), {"'input_scale'", ".normalize = true"});
  refuse(golden("model"), {"missing: 'enc.weight'", "more"});
  refuse(write_all(folder / "file", read_all(golden("expert")), {{"format_version", "2"}}),
         {"format_version '2'", "upgrade"});

  const auto wide = hx::load_expert<B, double>(golden("expert"));
  wide.b_proj.bias->value().mutable_data()[11] = 1e39;
  hx::save(folder / "file", wide);
  refuse(folder / "file", {"'b_proj.bias'", "out of range"});
}

BOOST_AUTO_TEST_SUITE_END()
