#include "hyperexpert/distill.hpp"
#include "support/backend.hpp"
#include "walk/teachers.hpp"

BOOST_AUTO_TEST_SUITE(distilling_a_model)

using B = support::Backend;
using files::Path;
using support::check_error;
using teachers::contents;

struct Job : teachers::Tiny {
  Path out = folder / "out";
  hx::DistillModelOptions options{.c = 4,
                                  .r = 2,
                                  .b = 4,
                                  .steps = 6,
                                  .batch = 32,
                                  .survey_tokens = 32,
                                  .job = {.checkpoint_every = 2}};

  hx::ModelResult run(const Path& teacher, const hx::JobCallbacks& callbacks = {}) const {
    return hx::distill_model<B, float>(teacher, ids, out, options, callbacks);
  }
};

BOOST_FIXTURE_TEST_CASE(the_folder_opens_and_has_the_kl_that_was_reported, Job) {
  const auto held_out = hx::copy_to<B>(hx::WalkText::split(ids).held_out);
  options.layers = {1};
  for (const Path& path : {dense, routed}) {
    remove_all(out);
    const hx::ModelResult result = run(path);
    const auto teacher = hx::load_decoder<B, float>(path);
    const auto model = hx::load_decoder<B, float>(out);
    const double kl = model.kl_divergence(held_out, teacher.hidden(held_out)).item();
    BOOST_TEST(std::abs(result.kl / kl - 1) < 1e-3);
    BOOST_TEST(result.layers.at(0).kl < result.layers.at(0).kl_without);
    const auto& sizes = model.block<hx::GemmaHyperExpert<B, float>>(1).options();
    BOOST_TEST((sizes.form == hx::GeneratorForm::gated && sizes.normalize));
    BOOST_TEST(result.layers.at(0).parameters == hx::expert_params(16, 4, 2, 4) + 16);
  }
}

#ifndef HX_TEST_GPU  // the emulated one is too slow for these

/// A callback that throws leaves no chance to save anything.
BOOST_FIXTURE_TEST_CASE(a_run_that_is_cut_off_anywhere_resumes_to_the_same_bits, Job) {
  ids = hx::HostIds({80, 16});  // two pieces, and one that is held out
  for (std::int32_t& id : ids.mutable_span()) id = static_cast<std::int32_t>(rng.below(40));
  run(dense);
  const auto expected = contents(out);
  remove_all(out);
  options.job.memory = 0;
  int cuts = 0;
  for (bool is_done = false; !is_done && cuts < 100;) {
    hx::Index left = 3 + rng.below(4) + cuts / 2;
    try {
      run(dense, {.on_progress = [&](auto&&...) { hx::require(--left > 0, "cut off"); }});
      is_done = true;
    } catch (const hx::Error& error) {
      BOOST_TEST_REQUIRE(error.what() == std::string("cut off"));
      ++cuts;
    }
  }
  BOOST_TEST(cuts > 5);
  BOOST_TEST((contents(out) == expected));

  remove(out / "model-00003-of-00004.safetensors");
  run(dense);
  BOOST_TEST((contents(out) == expected));
}

BOOST_FIXTURE_TEST_CASE(nothing_but_a_run_of_other_settings_is_overwritten, Job) {
  put("terms", "dense/LICENSE");
  put("private", "dense/notes.txt");
  options.layers = {2};
  std::string notes;
  const hx::JobCallbacks noting{.on_note = [&](const std::string& text) { notes += text; }};
  run(dense, noting);
  const auto first = contents(out);
  BOOST_TEST((first.contains("LICENSE") && !first.contains("notes.txt")));
  for (const char* part : {"memory: ", "disk: ", "time: ", "notes.txt"})
    BOOST_TEST(notes.find(part) != std::string::npos);
  run(dense, noting);
  BOOST_TEST(notes.ends_with("finished earlier"));

  options.seed = 1;
  check_error([&] { run(dense); }, {"`seed` was '0'", "`overwrite`"});
  options.job.overwrite = true;
  put("my own terms", "out/LICENSE");
  check_error([&] { run(dense); }, {"LICENSE", "would be lost"});
  put("terms", "out/LICENSE");
  BOOST_TEST((contents(out) == first));
  run(dense);
  BOOST_TEST((contents(out) != first));
  out = dense;
  check_error([&] { run(dense); }, {"already holds"});
}

BOOST_FIXTURE_TEST_CASE(what_cannot_be_done_is_refused_before_any_work, Job) {
  options.c = 2'000'000'000;
  options.b = 2'000'000'000;
  check_error([&] { run(dense); }, {"need", "bytes"});
  options = {.keep = 0.1, .c = 8};
  check_error([&] { run(dense); }, {"`keep` is 0.1", "c = 8"});
  options = {};
  check_error([&] { run(dense); }, {"give `keep`"});
  options = {.keep = 0.3, .layers = {3}};
  check_error([&] { run(dense); }, {"no layer 3"});
  BOOST_TEST(!exists(out));
}

BOOST_AUTO_TEST_CASE(experts_that_do_not_help_are_called_so) {
  const auto says_so = [](double kl) {
    return hx::summary_of({.kl = kl, .kl_without = 2}).find("no better") != std::string::npos;
  };
  BOOST_TEST((says_so(2) && says_so(NAN) && !says_so(1.9)));
}

#endif

BOOST_AUTO_TEST_SUITE_END()
