#include "data/caches.hpp"

BOOST_FIXTURE_TEST_SUITE(fitting, caches::Folder)

using namespace caches;

BOOST_AUTO_TEST_CASE(one_exact_huge_token_flatters_the_pooled_errors_alone) {
  const Matrix y = table(1000, 1, [](Index row, Index) { return row == 0 ? 1000 : 1; });
  const hx::Errors errors =
      hx::measure_errors(cache(Matrix({1000, 1}), y), all_rows(1000), [](const hx::Tokens& tokens) {
        std::vector<float> change = tokens.y;
        std::replace(change.begin(), change.end(), 1.0F, 0.0F);
        return change;
      });
  BOOST_TEST(errors.rel_mse == 999.0 / 1'000'999);
  BOOST_TEST(errors.pooled == errors.rel_mse);
  BOOST_TEST(errors.per_token == 0.999);
  BOOST_TEST(errors.median == 1);
}

BOOST_AUTO_TEST_CASE(the_median_leaves_out_tokens_that_the_block_does_not_change) {
  const hx::Cache source = cache(Matrix({3, 1}, {1, 1, 1}), Matrix({3, 1}, {1, 3, 5}));
  const hx::Errors errors = hx::measure_errors(
      source, all_rows(3), [](const hx::Tokens&) { return std::vector<float>{1, 1, 1}; });
  BOOST_TEST(errors.rel_mse == 11.0 / 35);
  BOOST_TEST(errors.pooled == 11.0 / 20);
  BOOST_TEST(errors.median == (1.0 / 4 + 9.0 / 16) / 2);
}

BOOST_AUTO_TEST_CASE(scales_fold_into_the_weights) {
  const Matrix x =
      table(50, 6, [&](Index, Index i) { return rng.normal() * static_cast<double>(i * i * i); });
  const hx::Cache source = cache(x, hx::randn<B, float>({50, 6}, rng, 30));
  const hx::Scaling scaling(source);
  BOOST_TEST(scaling.input[0] == scaling.input[3], "a dead channel gets the typical scale");
  for (const bool normalize : {false, true}) {
    const hx::ScaledExpert<B, float> expert(
        {.d = 6, .c = 5, .r = 3, .b = 4, .normalize = normalize}, rng);
    hx::for_each_parameter(expert, [&](std::string_view, auto& parameter) {
      parameter.value().assign(hx::randn<B, float>(parameter.shape(), rng, 0.5));
    });
    const Matrix u = x.clone();
    scaling.fold_input(u);
    hx::GrowingTape<B> tape;
    std::vector<float> expected = expert.change(tape, {.x = u}).to_vector();
    for (std::size_t i = 0; i < expected.size(); ++i)
      expected[i] = x.span()[i] + scaling.output * expected[i];
    expert.fold(scaling);
    BOOST_TEST(support::relative_error(expert(x), expected) < 5e-6);
  }
}

BOOST_AUTO_TEST_CASE(the_weighted_loss_and_its_gradient) {
  hx::Tape<B, 1> tape;
  const auto prediction = tape.watch(Matrix({2, 2}, {1, 2, 3, 4}));
  const auto loss = hx::WeightedError()(
      tape, prediction,
      hx::Batch<B, float>{.y = Matrix({2, 2}, {0, 0, 4, 4}), .weight = Matrix({2}, {1, 3})});
  tape.backward(loss);
  BOOST_TEST(loss.item() == 4);
  BOOST_TEST(prediction.grad().to_vector() == (std::vector<float>{1, 2, -3, 0}));
}

// With a dead channel, a repeated one, and large means.
BOOST_AUTO_TEST_CASE(the_linear_map_finds_an_affine_block_and_saves_as_an_expert) {
  constexpr Index d = 150;
  double last = 0;
  const Matrix x = table(900, d, [&](Index, Index i) {
    return last = i == 0 ? 0 : i == 70 ? last : 0.5 * last + rng.normal() + 5;
  });
  const Matrix y = table(900, d, [&](Index row, Index i) {
    return 2 * x.data()[row * d + (7 * i + 3) % d] - static_cast<float>(i % 5);
  });
  const hx::Cache source = cache(x, y);
  const hx::detail::LinearMap<B> map(source, hx::Scaling(source), all_rows(800));
  const auto change = [&](const hx::Tokens& tokens) { return map.change(tokens); };
  BOOST_TEST(hx::measure_errors(source, all_rows(900), change).pooled < 1e-9);
  BOOST_TEST(support::relative_error(hx::detail::as_expert(map)(x), y) < 1e-5);
}

BOOST_AUTO_TEST_CASE(a_few_huge_outputs_do_not_decide_the_linear_map) {
  constexpr Index d = 8;
  const Matrix x = hx::randn<B, float>({2000, d}, rng);
  const Matrix y = table(2000, d, [&](Index row, Index i) {
    return row % 200 == 0 ? 1e4F : x.data()[row * d + i] + x.data()[row * d + (i + 1) % d];
  });
  const hx::Cache source = cache(x, y);
  const hx::detail::LinearMap<B> map(source, hx::Scaling(source), all_rows(2000));
  const auto change = [&](const hx::Tokens& tokens) { return map.change(tokens); };
  BOOST_TEST(hx::measure_errors(source, all_rows(2000), change).median < 1e-4);
}

BOOST_AUTO_TEST_CASE(a_budget_goes_where_it_gains_most_and_is_never_passed) {
  const hx::DistillOptions options{.budget = 30'000};
  const hx::detail::BudgetRange range(16, 3, options);
  BOOST_TEST(hx::detail::share_budget(30'000, range, {0.4, 0.1, 0.004, 0.001, 0, 0}) ==
             (std::vector<Index>{20'000, 5000, 5000}));
  BOOST_TEST(
      hx::detail::share_budget(30'000, range, {0.4, 0.1, 0.1, 0.025, 0.1, 0.025})[0] / 1500.0 == 10,
      boost::test_tools::tolerance(0.01));  // with error = a / size, sizes go as √a
  for (Index parameters = 194; parameters < 20'000; parameters += 97) {
    const Index count =
        hx::detail::Candidate{"", hx::detail::sizes_within(16, parameters, options)}.parameters();
    BOOST_TEST((parameters - 33 < count && count <= parameters));
    const auto even = hx::detail::sizes_within(16, parameters, {.multiple = 8});
    BOOST_TEST((hx::detail::Candidate{"", even}.parameters() <= parameters));
    BOOST_TEST((hx::detail::Candidate{"", even}.parameters() > parameters - hx::Index{8} * 33));
    for (const Index size : {even.c, even.b}) BOOST_TEST((size < 8 || size % 8 == 0));
  }
  support::check_error([] { hx::detail::BudgetRange(16, 3, {.budget = 581}); }, {"581", "582"});
}

BOOST_AUTO_TEST_CASE(bad_gradients_are_skipped_until_twenty_come_in_a_row) {
  hx::StepGuard guard;
  for (Index step = 1; step < 40; ++step) {
    BOOST_TEST(guard.accept(step, step == 20 ? 1 : step % 2 == 0 ? NAN : HUGE_VAL) == (step == 20));
  }
  support::check_error([&] { guard.accept(40, NAN); }, {"20 times in a row", "step 40"});
}

BOOST_AUTO_TEST_SUITE_END()
