#include "data/caches.hpp"

BOOST_FIXTURE_TEST_SUITE(own_students, caches::Folder)

using namespace caches;
using Value = hx::Variable<B, float>;

/// A linear map.
struct Mine : hx::Layer<Mine, B, float> {
  static constexpr std::size_t tape_nodes = 1;
  hx::Linear<B, float> map;

  explicit Mine(Index out = 4, hx::Rng rng = hx::Rng(1)) : map({4, out}, rng) {}
  Value forward(hx::Recorder<B>& tape, const Value& x) const { return map(tape, x); }
  void visit(auto&& member) const { member("map", map); }
};

/// The same with a residual, in a Scaling's units.
struct Scaled : hx::Layer<Scaled, B, float> {
  static constexpr std::size_t tape_nodes = 2;
  Mine inner;

  Value forward(hx::Recorder<B>& tape, const Value& x) const {
    return hx::add(tape, x, inner(tape, x));
  }
  Value change(hx::Recorder<B>& tape, const hx::Batch<B, float>& batch) const {
    return inner(tape, batch.x);
  }
  void visit(auto&& member) const { member("inner", inner); }
  void fold(const hx::Scaling& scaling) const {
    scaling.fold_input(inner.map.weight.value());
    scaling.fold_output(inner.map);
  }
};

static_assert(hx::Student<Mine> && !hx::ScaledStudent<Mine> && hx::ScaledStudent<Scaled>);
static_assert(hx::Student<files::Expert> && hx::Student<hx::Linear<B, double>>);
static_assert(!hx::Student<int> && !hx::Student<hx::MoEFeedForward<B, float>>);

/// y = x + its channels in reverse.
struct Block {
  Matrix x;
  Matrix y;
  hx::Cache cache{x, y};

  explicit Block(double size = 1, hx::Rng rng = hx::Rng(2))
      : x(hx::randn<B, float>({300, 4}, rng, size)), y(table(300, 4, [&](Index row, Index i) {
          return x.data()[4 * row + i] + x.data()[4 * row + 3 - i];
        })) {}
};

BOOST_AUTO_TEST_CASE(a_student_learns_by_fit_and_in_its_own_loop) {
  const Block block;
  const Mine mine;
  const hx::Errors held_out =
      hx::fit(mine, block.cache, {.steps = 200, .batch = 32, .lr = 5e-2, .seed = 1});
  BOOST_TEST(held_out.median < 1e-4);
  BOOST_TEST(support::relative_error(mine(block.x), block.y) < 1e-2);

  const Mine other;
  hx::AdamW optimizer(other, {.lr = 3e-2, .weight_decay = 0});
  hx::Tape<B, Mine::tape_nodes + 1> tape;
  hx::BatchStream<B, float> stream(block.cache, {.batch = 32, .seed = 1});
  for (int step = 0; step < 200; ++step) {
    const auto& batch = stream.next();
    tape.clear();
    optimizer.zero_grad();
    tape.backward(hx::rel_mse(tape, other(tape, batch.x), batch.y));
    optimizer.step();
  }
  BOOST_TEST(support::relative_error(other(block.x), block.y) < 1e-2);
}

BOOST_AUTO_TEST_CASE(a_scaled_student_ends_in_the_caches_units) {
  const Block block(1e4);
  const Scaled student;
  BOOST_TEST(hx::fit(student, block.cache, {.steps = 200, .batch = 32, .lr = 5e-2}).median < 1e-4);
  BOOST_TEST(support::relative_error(student(block.x), block.y) < 1e-2);
}

BOOST_AUTO_TEST_CASE(the_loss_groups_frozen_weights_and_callbacks_are_the_callers) {
  const Block block;
  const Mine mine;
  const std::vector<float> weights = mine.map.weight.to_vector();
  hx::set_frozen(mine.map.weight, true);
  const auto loss = [](hx::Recorder<B>& tape, const Value& guess,
                       const hx::Batch<B, float>& /*batch*/) {
    return hx::scale(tape, hx::mean(tape, guess), 0.5);
  };
  Index steps = 0;
  hx::fit(mine, block.cache,
          {.steps = 4,
           .batch = 8,
           .lr = 0.25,
           .optimizer = {.weight_decay = 0, .groups = {{hx::is_vector, 0, 2}}}},
          loss,
          {.on_step = [&](Index step, double /*loss*/) { steps = step; },
           .should_stop = [&] { return steps == 1; }});
  BOOST_TEST(steps == 2);
  BOOST_TEST(mine.map.weight.to_vector() == weights);
  BOOST_TEST(mine.map.bias->to_vector()[0] == -1, boost::test_tools::tolerance(1e-5F));
}

BOOST_AUTO_TEST_CASE(a_run_with_a_folder_resumes_to_the_same_bits_and_reports) {
  const Block block;
  hx::FitOptions options{.steps = 30, .batch = 8, .lr = 5e-2};
  const Mine whole;
  const double median = hx::fit(whole, block.cache, options).median;
  options.out = folder / "out";
  options.run.resume = true;
  int asked = 0;
  hx::fit(Mine(), block.cache, options, {}, {.should_stop = [&] { return ++asked == 9; }});
  BOOST_TEST(hx::read_training_state(options.out / "checkpoint.safetensors").step == 9);
  for (int time = 0; time < 2; ++time) {
    const Mine resumed;
    BOOST_TEST(hx::fit(resumed, block.cache, options).median == median);
    BOOST_TEST(resumed.map.weight.to_vector() == whole.map.weight.to_vector());
  }
  BOOST_TEST(hx::number_of(hx::read_distilled(options.out).at(0).result["expert"]["median"]) ==
             median);
  BOOST_TEST(files::contents(options.out / "report.html").find("linear map") != std::string::npos);
}

BOOST_AUTO_TEST_CASE(what_cannot_learn_is_refused_before_any_work) {
  const Block block;
  const hx::FitOptions options{.out = folder / "out"};
  support::check_error([&] { hx::fit(Mine(3), block.cache, options); }, {"[2, 4] to [2, 3]"});
  const Mine frozen;
  hx::set_frozen(frozen, true);
  support::check_error([&] { hx::fit(frozen, block.cache, options); }, {"no trainable parameter"});
  support::check_error([&] { hx::fit(Mine(), block.cache, {.batch = 0}); }, {"`batch` must be"});
  BOOST_TEST(!exists(options.out));
  const hx::FolderLock lock(options.out);
  support::check_error([&] { hx::fit(Mine(), block.cache, options); }, {"another run"});
}

BOOST_AUTO_TEST_CASE(a_student_that_diverges_is_an_error_and_is_not_saved) {
  const Block block;
  const hx::FitOptions options{.steps = 1, .lr = 1e39, .out = folder / "out"};
  support::check_error([&] { hx::fit(Mine(), block.cache, options); },
                       {"map.weight is not finite"});
  BOOST_TEST(!exists(options.out / "student.safetensors"));
}

BOOST_AUTO_TEST_SUITE_END()
