// What save_decoder takes along, what it may replace, and what its folders open as.

#include <sys/stat.h>

#include "hyperexpert/decoder.hpp"
#include "io/files.hpp"

BOOST_AUTO_TEST_SUITE(saving)

namespace fs = std::filesystem;
using B = hx::EigenCpu;
using Model = hx::Decoder<B, float>;
using Names = std::vector<fs::path>;
using files::contents;
using hx::detail::Json;
using support::check_error;
using support::relative_error;

/// The fixture as `teacher`, with a card, a licence and a tokenizer.
struct Teacher : files::Folder {
  fs::path teacher = folder / "teacher";
  fs::path out = folder / "out";
  hx::Tensor<B, std::int32_t> ids{{1, 4}, {2, 7, 11, 5}};

  Teacher() {
    create_directories(teacher);
    for (const char* name : {"config.json", "model.safetensors"})
      copy_file(support::data_file("fixtures/folder_0.1") / name, teacher / name);
    for (const std::string name : {"README.md", "LICENSE", "tokenizer.json"})
      put("the teacher's " + name, "teacher/" + name);
  }

  Model load() const { return hx::load_decoder<B, float>(teacher); }

  void check_opens_as(const Model& model) const {
    const Model again = hx::load_decoder<B, float>(out);
    BOOST_TEST(relative_error(again(ids).logits, model(ids).logits) < 1e-6);
    BOOST_TEST(again.footprint() == model.footprint());
  }

  Json saved_config() const { return Json::parse(contents(out / "config.json")); }
};

std::map<fs::path, std::string> snapshot(const fs::path& folder) {
  std::map<fs::path, std::string> all;
  for (const auto& entry : fs::recursive_directory_iterator(folder))
    all[entry.path().lexically_relative(folder)] = entry.is_directory() ? "" : contents(entry);
  return all;
}

BOOST_FIXTURE_TEST_CASE(only_a_models_files_belong_to_it, files::Folder) {
  const Names kept{
      "LICENSE-MODEL",     "License.txt", "USE_POLICY.md", "additional_chat_templates/tools.jinja",
      "config.json",       "helpers.py",  "net.py",        "pieces.dat",
      "tokenizer.model.v3"};
  const Names left{".env",
                   "LICENSE_KEY.txt",
                   "additional_chat_templates/notes.txt",
                   "drivers_license.pdf",
                   "edited_LICENSE",
                   "ids.npy",
                   "results.json",
                   "train.py"};
  create_directories(folder / "additional_chat_templates");
  for (const Names* names : {&kept, &left}) {
    for (const fs::path& name : *names) put("", name);
  }
  put(R"({"limit": Infinity, "auto_map": {"A": [null, "a/b--net.A"]}, "name": "train.A"})",
      "config.json");
  put("import train\nfrom .helpers import f\nVOCAB_FILES_NAMES = {'file': 'pieces.dat'}", "net.py");
  put("", "model-00001-of-00002.safetensors");
  const hx::ModelFiles found = hx::model_files(folder);
  BOOST_TEST(found.kept == kept, boost::test_tools::per_element());
  BOOST_TEST(found.left == left, boost::test_tools::per_element());
  BOOST_TEST(found.weights.size() == 1U);
}

BOOST_FIXTURE_TEST_CASE(it_names_what_it_left_and_widens_no_permissions, Teacher) {
  put("", "teacher/.env");
  put("", "teacher/ids.npy");
  ::chmod((teacher / "LICENSE").c_str(), 0600);
  BOOST_TEST(hx::save_decoder(out, load()).left_behind == (Names{".env", "ids.npy"}),
             boost::test_tools::per_element());
  BOOST_TEST(snapshot(out).size() == 5U);
  ::chmod((out / "model.safetensors").c_str(), 0600);
  hx::save_decoder(out, load());
  for (const char* name : {"LICENSE", "model.safetensors"})
    BOOST_TEST((status(out / name).permissions() == fs::perms{0600}));
}

BOOST_FIXTURE_TEST_CASE(an_earlier_runs_card_stays_behind, Teacher) {
  put("---\r\ntags:\r\n- hyperexpert\r\n---\r\nIts KL is 0.5.", "teacher/README.md");
  put("the first card", "teacher/teacher_README.md");
  BOOST_TEST(hx::save_decoder(out, load()).left_behind == Names{"README.md"},
             boost::test_tools::per_element());
  BOOST_TEST(!exists(out / "README.md"));
  BOOST_TEST(contents(out / "teacher_README.md") == "the first card");

  put(Json{{"files", {{"README.md", file_size(teacher / "README.md")}}}}.dump(),
      "teacher/shrink.json");
  hx::save_decoder(teacher, load(), {.overwrite = true});
  BOOST_TEST((snapshot(teacher).size() == 5U && !exists(teacher / "README.md")));
}

BOOST_FIXTURE_TEST_CASE(it_replaces_only_its_own_work, Teacher) {
  const Model model = load();
  const auto check_refused = [&](const fs::path& target, std::string_view name) {
    const auto before = snapshot(target);
    check_error([&] { hx::save_decoder(target, model); }, {name, "overwrite"});
    BOOST_TEST((snapshot(target) == before));
  };
  check_refused(teacher, "model.safetensors");
  create_directories(out);
  for (const std::string name : {"README.md", "LICENSE", "config.json", "notes.txt"}) {
    put("a project's", "out/" + name);
    check_refused(out, name);
    remove(out / name);
  }
  put("", "out/.DS_Store");
  hx::save_decoder(out, model);
  hx::save_decoder(out, model);

  put("edited", "out/README.md");
  check_refused(out, "README.md");
  hx::save_decoder(out, hx::load_decoder<B, float>(out));  // which takes the edited card along
  check_refused(out, "README.md");
  put("another model's", "out/chat_template.jinja");
  put("mine", "out/notes.txt");
  hx::save_decoder(out, model, {.overwrite = true});
  BOOST_TEST(contents(out / "README.md") == "edited");
  BOOST_TEST(contents(out / "teacher_README.md") == "the teacher's README.md");
  BOOST_TEST((exists(out / "notes.txt") && exists(out / ".DS_Store")));
  BOOST_TEST(!exists(out / "chat_template.jinja"));
}

BOOST_FIXTURE_TEST_CASE(a_save_of_release_0_2_is_its_own, Teacher) {
  put("a copy", "teacher/results.json");
  copy(teacher, out);
  put(saved_config().dump(2) + '\n', "out/config.json");
  hx::SafetensorsWriter old;
  old.add("model.norm.weight", hx::zeros<B, float>({16}));
  old.write(out / "model.safetensors");
  put("edited", "out/README.md");
  check_error([&] { hx::save_decoder(out, load()); }, {"holds 'README.md',"});
  remove(out / "README.md");
  hx::save_decoder(out, load());
  check_opens_as(load());
  BOOST_TEST((exists(teacher / "results.json") && !exists(out / "results.json")));
}

BOOST_FIXTURE_TEST_CASE(links_to_the_hubs_cache_are_not_written_through, Teacher) {
  create_directories(out);
  const auto before = snapshot(teacher);
  for (const auto& file : before) create_symlink("../teacher" / file.first, out / file.first);
  hx::save_decoder(out, load(), {.overwrite = true});
  BOOST_TEST((snapshot(teacher) == before && !is_symlink(out / "model.safetensors")));
}

BOOST_FIXTURE_TEST_CASE(weights_that_are_not_finite_replace_nothing, Teacher) {
  const Model model = load();
  hx::save_decoder(out, model);
  hx::save(folder / "norm", model.norm);
  const auto before = snapshot(folder);
  for (const double value : {HUGE_VAL, double{NAN}}) {
    model.norm.weight.value().assign(hx::full<B, float>({16}, value));
    for (const fs::path& target : {out, folder / "new" / "deep"})
      check_error([&] { hx::save_decoder(target, model); }, {"model.norm.weight", "not finite"});
  }
  check_error([&] { hx::save(folder / "norm", model.norm); }, {"NaN", "new name"});
  BOOST_TEST((snapshot(folder) == before));
}

BOOST_FIXTURE_TEST_CASE(tying_and_sharing_follow_the_model, Teacher) {
  Model model = load();
  model.lm_head.emplace(hx::randn<B, float>({40, 16}, rng), std::nullopt);
  hx::save_decoder(out, model);
  BOOST_TEST(saved_config()["tie_word_embeddings"].get<bool>() == false);
  check_opens_as(model);

  model = hx::load_decoder<B, float>(out);
  model.lm_head->weight = model.embed_tokens.weight;
  model.layers[1].input_layernorm.weight = model.layers[0].input_layernorm.weight;
  hx::GemmaHyperExpert<B, float> expert({.d = 16, .c = 2, .r = 2, .b = 3}, rng);
  expert.b_proj.bias = model.layers[0].input_layernorm.weight;
  model.splice(1, std::move(expert));
  hx::save_decoder(out, model);
  BOOST_TEST(saved_config()["tie_word_embeddings"].get<bool>() == true);
  check_opens_as(model);
  const Model again = hx::load_decoder<B, float>(out);
  const auto& loaded = again.block<hx::GemmaHyperExpert<B, float>>(1);
  BOOST_TEST(loaded.b_proj.bias->identity() == again.layers[0].input_layernorm.weight.identity());

  model.layers[0].self_attn.o_proj.bias.emplace(hx::zeros<B, float>({16}));
  check_error([&] { hx::save_decoder(out, model); }, {"o_proj.bias", "hx::save"});
}

BOOST_FIXTURE_TEST_CASE(layers_written_apart_open_as_one_model, Teacher) {
  const Model model = load();
  hx::detail::SavedConfig config(*model.origin);
  hx::detail::SavedTensors first(config);
  hx::detail::SavedTensors second(config, model.origin->stored_kind());
  first.add_stored_ends();
  config.describe(0, first.add_stored_layer(0));
  config.describe(1, second.add_layer(1, model.layers[1]));
  first.file.write(folder / "a");
  second.file.write(folder / "b");
  hx::save_decoder(out, model);
  hx::detail::FolderWriter(out, *model.origin, false)
      .write(config.finished(), Names{folder / "a", folder / "b"});
  BOOST_TEST(!exists(out / "model.safetensors"));
  check_opens_as(model);
  hx::save_decoder(out, model);
  BOOST_TEST(snapshot(out).size() == 5U);
}

BOOST_AUTO_TEST_CASE(fp16_is_rounded_to_the_nearest_even) {
  using hx::detail::Half;
  int wrong = 0;
  for (std::uint16_t bits = 0; bits < 0x7bff; ++bits) {
    const double low = Half{bits};
    const double middle = (low + Half{static_cast<std::uint16_t>(bits + 1)}) / 2;
    if (Half::nearest(-low).bits != (bits | 0x8000) ||
        Half::nearest(middle).bits != bits + bits % 2 ||
        Half::nearest(std::nextafter(middle, 0)).bits != bits)
      ++wrong;
  }
  BOOST_TEST(wrong == 0);
  BOOST_TEST(Half::nearest(65519).bits == 0x7bff);
  BOOST_TEST(Half::nearest(65520).bits == 0x7c00);
}

BOOST_AUTO_TEST_SUITE_END()
