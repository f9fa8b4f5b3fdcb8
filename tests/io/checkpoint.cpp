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

BOOST_AUTO_TEST_CASE(frozen_parameters_are_saved_as_fresh_ones_and_load_either_way) {
  const auto run = [](std::uint64_t seed, bool frozen) {
    auto made = std::make_unique<Run<hx::bfloat16>>(seed);
    hx::set_frozen(made->sometimes, frozen);
    return made;
  };
  const auto straight = run(1, true);
  straight->train(0, 3);
  hx::save_checkpoint(folder / "without", *straight, straight->optimizer, {});
  hx::set_frozen(straight->sometimes, false);
  hx::save_checkpoint(folder / "with", *straight, straight->optimizer, {});
  const std::string name = "training/optimizer/sometimes.weight";
  const hx::Safetensors saved(folder / "without");
  BOOST_TEST(saved.names() == hx::Safetensors(folder / "with").names());
  BOOST_TEST(hx::as_eigen(saved.read<B, float>(name + ".m")).isZero(0));
  BOOST_TEST(support::values(saved.read<B, float>(name + ".master")) ==
             support::values(straight->sometimes.weight));
  straight->train(3, 6);
  hx::set_frozen(straight->sometimes, true);
  hx::save_checkpoint(folder / "trained, then frozen", *straight, straight->optimizer, {});
  hx::set_frozen(straight->sometimes, false);
  straight->train(6, 9);

  for (const auto& [file, step] :
       {std::pair{"without", 3}, {"with", 3}, {"trained, then frozen", 6}}) {
    for (const bool frozen : {true, false}) {
      const auto resumed = run(2, frozen);
      resumed->train(0, 2);
      hx::load_checkpoint(folder / file, *resumed, resumed->optimizer);
      hx::set_frozen(resumed->sometimes, false);
      resumed->train(step, 9);
      BOOST_TEST((weights(*resumed) == weights(*straight)), file);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_load_renews_master_weights_also_where_it_changes_nothing) {
  const hx::Parameter weight(hx::full<B, hx::bfloat16>({1}, 1));
  hx::save(folder / "file", weight);
  hx::SGD optimizer(weight, {.lr = 0.0015});  // one step rounds back to 1, and two do not
  hx::Tape<B, 1> tape;
  tape.backward(hx::sum(tape, weight));
  optimizer.step();
  hx::load(folder / "file", weight);
  optimizer.step();
  BOOST_TEST(weight.value().item() == 1);
  optimizer.step();
  BOOST_TEST(weight.value().item() < 1);
}

BOOST_AUTO_TEST_CASE(an_optimizer_of_ones_own_trains_and_resumes) {
  const auto rule = [](hx::TrainedParameter<B, hx::bfloat16>& p) {
    return [w = p.weights(), g = p.gradient(), sum = p.moment(0),
            lr = static_cast<float>(p.lr)](hx::Index i) {
      sum[i] += hx::widen(g[i]);
      w.set(i, w.get(i) - lr * sum[i]);
    };
  };
  const auto train = [](const auto& weight, hx::Optimizer& optimizer) {
    hx::Tape<B, 1> tape;
    optimizer.zero_grad();
    tape.backward(hx::sum(tape, weight));
    for (int step = 0; step < 2; ++step) optimizer.step();
  };
  const hx::Parameter first(hx::full<B, hx::bfloat16>({2}, 1));
  hx::CustomOptimizer saved(first, {.lr = 0x1p-11, .moments = {"sum"}}, rule);
  train(first, saved);
  hx::save_checkpoint(folder / "file", first, saved, {});

  const hx::Parameter second(hx::full<B, hx::bfloat16>({2}, 7));
  hx::CustomOptimizer resumed(second, {.moments = {"sum"}}, rule);
  hx::load_checkpoint(folder / "file", second, resumed);
  train(second, resumed);
  train(second, resumed);
  BOOST_TEST(weights(second)[1] == 1 - 3 * 0x1p-8);  // 1 − (1 + 2 + … + 6) · lr, rounded

  hx::SGD other(second);
  check_error([&] { hx::load_checkpoint(folder / "file", second, other); }, {".velocity", ".sum"});
  hx::CustomOptimizer without(second, {}, rule);
  check_error([&] { without.step(); }, {"moment 0", "name 0"});
  check_error([&] { hx::CustomOptimizer(second, {.moments = {"master"}}, rule); }, {"'master'"});
}

BOOST_AUTO_TEST_SUITE_END()
