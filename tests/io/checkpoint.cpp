#include "io/files.hpp"

BOOST_FIXTURE_TEST_SUITE(checkpoints, files::Folder)

using namespace files;
using support::check_error;

template <class T>
void check_resume(const Path& folder, bool lean) {
  const hx::TrainingState state{
      5, {{"cache", "caf\xe9 100%"}}, {{"sample", std::string("\xff\0%41", 5)}}};
  Run<T> straight(1, lean);
  straight.train(0, 5);
  hx::save_checkpoint(folder / "middle", straight, straight.optimizer, state);
  straight.train(5, 12);
  hx::save_checkpoint(folder / "straight", straight, straight.optimizer, {});

  for (const int stale_steps : {0, 2}) {
    Run<T> resumed(2, lean);
    resumed.train(0, stale_steps);
    const hx::TrainingState loaded =
        hx::load_checkpoint(folder / "middle", resumed, resumed.optimizer, state.settings);
    BOOST_TEST(loaded.step == 5);
    BOOST_TEST((loaded.settings == state.settings && loaded.progress == state.progress));
    resumed.train(5, 12);
    hx::save_checkpoint(folder / "resumed", resumed, resumed.optimizer, {});
    BOOST_TEST((contents(folder / "resumed") == contents(folder / "straight")));
  }

  Run<T> unsaved(1, lean);
  unsaved.train(0, 12);
  BOOST_TEST((weights(unsaved) == weights(straight)));
}

BOOST_AUTO_TEST_CASE(a_resumed_run_ends_with_the_same_bits) {
  check_resume<float>(folder, false);
  check_resume<hx::bfloat16>(folder, false);
  check_resume<hx::bfloat16>(folder, true);
}

BOOST_AUTO_TEST_CASE(another_run_is_refused_and_left_as_it_was) {
  const Path path = folder / "checkpoint";
  const hx::Metadata settings{{"lr", "0.01"}, {"seed", "1"}, {"steps", "9"}};
  Run<hx::bfloat16> saved(1);
  saved.train(0, 3);
  hx::save_checkpoint(path, saved, saved.optimizer, {3, settings});
  BOOST_TEST(hx::read_training_state(path).step == 3);

  const auto refuse = [&](auto&& run, const Path& from, const hx::Metadata& now,
                          std::initializer_list<std::string_view> parts) {
    hx::save_checkpoint(folder / "before", run, run.optimizer, {});
    check_error([&] { hx::load_checkpoint(from, run, run.optimizer, now); }, parts);
    hx::save_checkpoint(folder / "after", run, run.optimizer, {});
    BOOST_TEST((contents(folder / "after") == contents(folder / "before")));
  };
  refuse(Run<hx::bfloat16>(2), path, {{"lr", "0.02"}, {"batch", "8"}, {"steps", "9"}},
         {"lr was '0.01', but is now '0.02'", "batch was unset", "seed was '1', but is now unset"});
  refuse(Run<hx::bfloat16>(2, true), path, settings, {"unexpected", "always.weight.master"});
  refuse(Run<float>(2), path, settings, {"unexpected", "always.weight.master"});
  refuse(Run<float>(2), put(contents(path).substr(0, 3000)), settings, {"truncated"});
  hx::save(folder / "weights", saved);
  refuse(Run<float>(2), folder / "weights", {}, {"not a checkpoint", "hx::load"});
  Run<float> wide(1);
  hx::save_checkpoint(folder / "wide", wide, wide.optimizer, {});
  refuse(Run<hx::bfloat16>(2, true), folder / "wide", {}, {"scalar type", "F32", "BF16"});

  hx::load(path, wide);
  BOOST_TEST((weights(wide) == weights(saved)));
}

BOOST_AUTO_TEST_CASE(options_that_no_shape_shows_must_match) {
  const Model model(golden_model, rng);
  hx::AdamW optimizer(model);
  hx::save_checkpoint(folder / "file", model, optimizer, {});
  Model::Options options = golden_model;
  options.n_head = 2;
  const Model other(options, rng);
  hx::AdamW other_optimizer(other);
  check_error([&] { hx::load_checkpoint(folder / "file", other, other_optimizer); },
              {"n_head was '3', but is now '2'"});
}

BOOST_AUTO_TEST_SUITE_END()
