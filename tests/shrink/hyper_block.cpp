#include "hyperexpert/backend/cpu/eigen_cholesky.hpp"
#include "hyperexpert/shrink/refine.hpp"
#include "hyperexpert/shrink/within_budget.hpp"
#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(hyper_block)

using B = support::Backend;
using hx::Index;
using Host = hx::Tensor<hx::EigenCpu, float>;
using Block = hx::HyperBlock<B, float>;
using Shapes = std::map<std::string, hx::Shape>;
using Eigen::MatrixXd;

constexpr Index d = 6;

Shapes mlp(const std::string& name, Index width, bool gated, bool bias) {
  Shapes shapes{{name + ".up.weight", {width, d}}, {name + ".down.weight", {d, width}}};
  if (gated) shapes[name + ".gate.weight"] = {width, d};
  if (bias) shapes.insert({{name + ".up.bias", {width}}, {name + ".down.bias", {d}}});
  return shapes;
}

template <class T>
hx::NamedTensors<B, T> drawn(std::initializer_list<Shapes> parts, hx::Rng& rng) {
  hx::NamedTensors<B, T> tensors;
  for (const Shapes& part : parts) {
    for (const auto& [name, shape] : part) tensors[name] = hx::randn<B, T>(shape, rng, 0.5);
  }
  return tensors;
}

MatrixXd wide(const hx::Tensor<B, float>& tensor) {
  return hx::as_eigen(hx::copy_to<hx::EigenCpu>(tensor)).cast<double>();
}

/// A teacher with a cache of its own outputs, and a sensitivity that is far from the identity.
struct Problem {
  Block teacher;
  Host x;
  hx::Cache cache;
  hx::PredictedKl<B, float> loss;

  Problem(Block block, Index rows, hx::Rng& rng)
      : teacher(std::move(block)),
        x(hx::randn<hx::EigenCpu, float>({rows, d}, rng)),
        cache(x, hx::copy_to<hx::EigenCpu>(teacher(hx::copy_to<B>(x)))),
        loss(cache, Host({d, d}, {9, 2, 0, 0, 0, 0, 2, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0,
                                  0, 0, 0, 3, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0.1F})) {}

  /// On the training rows, where the statistics are taken.
  double kl_of(const Block& student) const {
    hx::CacheReader reader(cache);
    const auto pairs = reader.read_on<B>(hx::Split(cache.rows()).training_rows(cache.rows()));
    const hx::Batch<B, float> batch{pairs.x, pairs.y};
    hx::Recorder<B> tape;
    return loss(tape, student(tape, batch.x), batch).item();
  }
};

BOOST_AUTO_TEST_CASE(every_part_has_the_right_gradient) {
  hx::Rng rng(1);
  const Shapes norms{{"norm.weight", {d}},
                     {"norm.bias", {d}},
                     {"routed_norm.weight", {d}},
                     {"post_norm.weight", {d}},
                     {"base_post_norm.weight", {d}}};
  const Shapes router{{"router.weight", {6, d}},
                      {"router.bias", {6}},
                      {"router.selection_bias", {6}},
                      {"router.expert_scale", {6}},
                      {"base_gate.weight", {1, d}}};
  const Shapes generator{
      {"enc.weight", {2, d}}, {"enc.bias", {2}}, {"g_u.weight", {d, 2}}, {"g_v.weight", {d, 2}}};
  const auto check = [&](const hx::BlockForm& form, std::initializer_list<Shapes> parts) {
    const hx::HyperBlock<B, double> block(form, drawn<double>(parts, rng));
    std::vector<support::Weights> inputs = support::scramble(block, rng, 1.5);
    const auto x = inputs.emplace_back(support::random_weights({5, d}, rng));
    support::check_gradients(inputs, [&](support::Recorder& tape) {
      const auto y = block(tape, x);
      BOOST_TEST_REQUIRE(tape.size() <= block.tape_nodes);
      return y;
    });
  };
  check({.d = d, .activation = hx::Activation::relu}, {mlp("base", 3, false, true)});
  check({.d = d, .activation = hx::Activation::clamped_silu}, {mlp("base", 3, true, true)});
  check({.d = d,
         .norm = hx::InputNorm::layer,
         .norm_offset = 1,
         .multiplier = 0.3,
         .top_k = 2,
         .sigmoid_scores = true,
         .renormalize = true,
         .routed_scale = 2,
         .groups = 3,
         .top_groups = 2,
         .group_best = 2},
        {norms, router, generator, mlp("base", 1, true, false), mlp("experts.0", 2, true, true),
         mlp("experts.3", 1, true, true), mlp("experts.4", 3, true, false)});
}

BOOST_AUTO_TEST_CASE(tensors_that_do_not_fit_are_named) {
  hx::Rng rng(2);
  const auto with = [&](const Shapes& other) {
    return
        [&rng, other] { Block({.d = d}, drawn<float>({mlp("base", 4, true, false), other}, rng)); };
  };
  support::check_error(with({{"base.down.weight", {4, d}}}),
                       {"base.down.weight", "[4, 6]", "[6, 4]"});
  support::check_error(with({{"base.upp.weight", {4, d}}}), {"no use for base.upp.weight"});
  support::check_error(with({{"router.weight", {3, d}}}), {"top_k is 0"});
  support::check_error(with({{"enc.weight", {3, d}}}), {"g_u.weight is missing"});
}

BOOST_AUTO_TEST_CASE(a_gram_matrix_is_whole_across_its_bands) {
  hx::Rng rng(3);
  const auto rows = hx::randn<B, float>({5, 200}, rng);
  hx::Gram<B, float> gram(200);
  gram.add(rows.slice(0, 2));
  gram.add(rows.slice(2, 5));
  const MatrixXd expected = wide(rows).transpose() * wide(rows) / 5;
  BOOST_TEST(hx::as_eigen(gram.divided_by(gram.rows())).cast<double>().isApprox(expected, 5e-6));
}

BOOST_AUTO_TEST_CASE(the_pruner_agrees_with_least_squares_in_double) {
  constexpr Index n = 150;  // more than one block of the inversion
  hx::Rng rng(4);
  const MatrixXd h = wide(hx::randn<B, float>({2 * n, n}, rng)).array() + 0.3;
  const MatrixXd outputs = wide(hx::randn<B, float>({n, d}, rng));
  MatrixXd gram = h.transpose() * h;
  const auto cells = [](const MatrixXd& m) {
    return hx::detail::FloatMatrix(m.rows(), m.cols(), m);
  };
  hx::detail::Pruner pruner(cells(gram), cells(outputs), cells(MatrixXd::Identity(d, d)), 0.01, 0);
  pruner.narrow_to(70);
  const auto [kept, refitted] = pruner.result();
  gram.diagonal() *= 1.01;
  const MatrixXd across = MatrixXd(gram(kept, Eigen::seqN(0, n))) * outputs;
  const MatrixXd best = MatrixXd(gram(kept, kept)).llt().solve(across);
  BOOST_TEST(hx::as_eigen(refitted.tensor()).cast<double>().isApprox(best, 1e-3));
  const double lost = (outputs.transpose() * gram * outputs - across.transpose() * best).trace();
  BOOST_TEST(pruner.costs().back() == lost / 2, boost::test_tools::tolerance(1e-3));
}

// As on a job whose answers are all alike.
BOOST_AUTO_TEST_CASE(neurons_that_all_fire_together_share_out_the_output) {
  constexpr Index n = 260;  // more than two blocks of the inversion
  constexpr double ridge = 0.001;
  const auto ones = [](Index rows, Index columns) {
    return hx::detail::FloatMatrix(rows, columns, MatrixXd::Ones(rows, columns));
  };
  hx::detail::Pruner pruner(ones(n, n), ones(n, 1), ones(1, 1), ridge, 0);
  pruner.narrow_to(240);
  const float total = hx::as_eigen(pruner.result().second.tensor()).sum();
  BOOST_TEST(total == float{n}, boost::test_tools::tolerance(1e-3F));
}

BOOST_AUTO_TEST_CASE(twins_and_dead_neurons_go_for_nothing_and_one_of_each_twin_stays) {
  hx::Rng rng(5);
  auto tensors = drawn<float>({mlp("base", 9, true, false)}, rng);
  for (const char* name : {"base.up.weight", "base.gate.weight"}) {
    tensors[name].slice(4, 8).assign(tensors[name].slice(0, 4));
    tensors[name].slice(8, 9).assign(hx::zeros<B, float>({1, d}));
  }
  const Problem problem({{.d = d}, tensors}, 200, rng);
  const hx::Neurons<B, float> neurons(problem.teacher, problem.cache, problem.loss);
  BOOST_TEST(problem.kl_of(neurons.narrowed({4})) < 1e-3 * problem.kl_of(neurons.narrowed({0})));
  support::check_error([&] { neurons.narrowed({10}); }, {"width 9", "10"});
}

// Without a norm after the MLPs the prediction is exact, apart from the ridge.
BOOST_AUTO_TEST_CASE(the_predicted_cost_is_the_students) {
  hx::Rng rng(6);
  const Problem problem({{.d = d, .multiplier = 0.4, .top_k = 2},
                         drawn<float>({mlp("base", 5, false, true),
                                       mlp("experts.0", 4, true, false),
                                       mlp("experts.1", 3, true, false),
                                       mlp("experts.2", 4, true, true),
                                       {{"router.weight", {3, d}}, {"base_gate.weight", {1, d}}}},
                                      rng)},
                        600, rng);
  const hx::Neurons<B, float> neurons(problem.teacher, problem.cache, problem.loss,
                                      {.ridge = 0, .narrow_expert_ridge = 0});
  const std::vector<hx::WidthCosts> costs = neurons.costs();
  const auto close = boost::test_tools::tolerance(0.01);
  BOOST_TEST(problem.kl_of(neurons.narrowed({2, 4, 3, 4})) == costs[0].kl[2], close);
  BOOST_TEST(problem.kl_of(neurons.narrowed({5, 4, 0, 4})) == costs[2].kl[0], close);
  BOOST_TEST(problem.kl_of(neurons.narrowed({5, 4, 3, 1})) == costs[3].kl[1], close);
}

BOOST_AUTO_TEST_CASE(only_an_expert_narrower_than_d_stays_near_its_teachers_weights) {
  hx::Rng rng(6);
  const Problem problem({{.d = d, .top_k = 1},
                         drawn<float>({mlp("base", d - 1, true, false),
                                       mlp("experts.0", d - 1, true, false),
                                       mlp("experts.1", d, true, false),
                                       {{"router.weight", {2, d}}}},
                                      rng)},
                        600, rng);
  const hx::Neurons<B, float> usual(problem.teacher, problem.cache, problem.loss);
  const hx::Neurons<B, float> refitting(problem.teacher, problem.cache, problem.loss,
                                        {.narrow_expert_ridge = 0.01});
  const auto ours = usual.costs();
  const auto others = refitting.costs();
  BOOST_TEST(ours[0].kl == others[0].kl);
  BOOST_TEST(ours[2].kl == others[2].kl);
  BOOST_TEST(ours[1].kl[0] == problem.kl_of(usual.narrowed({d - 1, 0, d})),
             boost::test_tools::tolerance(0.25));

  const MatrixXd teachers = wide(problem.teacher.mlps[1].down.weight.value());
  const auto moved = [&](const hx::Neurons<B, float>& neurons) {
    const MatrixXd kept = wide(neurons.narrowed({d - 1, 1, d}).mlps[1].down.weight.value());
    return (teachers.colwise() - kept.col(0)).colwise().norm().minCoeff();
  };
  BOOST_TEST(moved(usual) < 0.3 * moved(refitting));
}

BOOST_AUTO_TEST_CASE(a_budget_goes_where_it_saves_most) {
  const std::vector<hx::WidthCosts> mlps{
      {{90, 40, 20, 10, 0}, 10}, {{9, 4, 2, 1, 0}, 10}, {{8, 8, 8, 8, 0}, 10, true}};
  BOOST_TEST(hx::share_widths(mlps, 120, 1) == (std::vector<Index>{4, 4, 4}));
  BOOST_TEST(hx::share_widths(mlps, 109, 1) == (std::vector<Index>{4, 2, 4}));
  BOOST_TEST(hx::share_widths(mlps, 60, 2) == (std::vector<Index>{4, 2, 0}));
  support::check_error([&] { hx::share_widths(mlps, 19, 1); }, {"19", "20"});
}

BOOST_AUTO_TEST_CASE(a_student_keeps_its_budget_and_learns) {
  hx::Rng rng(7);
  const Problem problem({{.d = d}, drawn<float>({mlp("base", 16, true, false)}, rng)}, 400, rng);
  const std::vector<float> before = problem.teacher.mlps[0].up.weight.to_vector();
  const hx::Neurons<B, float> neurons(problem.teacher, problem.cache, problem.loss);
  const Block student = hx::within_budget(
      neurons, neurons.costs(), {.parameters = 165, .multiple = 1, .generator_share = 0.2});
  BOOST_TEST(student.footprint() == 19 + 7 * 18);
  BOOST_TEST(problem.kl_of(student) == problem.kl_of(neurons.narrowed({7})));

  const hx::Refined kl = hx::refine(student, problem.cache, problem.loss, {.passes = 3});
  BOOST_TEST(kl.after < 0.8 * kl.before);
  BOOST_TEST(kl.before < kl.without);
  BOOST_TEST(problem.teacher.mlps[0].up.weight.to_vector() == before);

  const double trained = problem.kl_of(student);
  const hx::Refined shaken =
      hx::refine(student, problem.cache, problem.loss, {.passes = 0.2, .lr = 30});
  BOOST_TEST(shaken.after == shaken.before);
  BOOST_TEST(problem.kl_of(student) == trained);
}

BOOST_AUTO_TEST_CASE(a_student_keeps_the_share_of_its_training_that_does_best) {
  hx::Rng rng(7);
  const Block student({.d = d}, drawn<float>({mlp("base", 16, true, false)}, rng));
  auto weight = student.tensors().at("base.up.weight");
  const auto start = hx::detail::cloned(student.tensors());
  const float first = weight.to_vector()[0];
  const auto change = [&] { return weight.to_vector()[0] - first; };
  const auto kept_of = [&](float trained, float best) {
    std::vector<float> values = weight.to_vector();
    values[0] = first + trained;
    weight.assign(std::span<const float>(values));
    const auto loss = [&] { return double{std::abs(change() - best)}; };
    const double least = hx::detail::step_back(student, start, std::abs(best), loss);
    BOOST_TEST(least == loss());
    return change();
  };
  BOOST_TEST(std::abs(kept_of(1, 1.5F) - 1) < 1e-5);
  BOOST_TEST(std::abs(kept_of(1, 0.55F) - 0.6) < 1e-5);
  BOOST_TEST(std::abs(kept_of(1, 0.1F) - 0.15) < 1e-5);
  BOOST_TEST(kept_of(1, -1) == 0);
  BOOST_TEST(kept_of(std::nanf(""), 1) == 0);
}

BOOST_AUTO_TEST_CASE(a_generator_takes_what_rounding_the_widths_leaves) {
  hx::Rng rng(7);
  const Problem problem({{.d = d}, drawn<float>({mlp("base", 32, true, false)}, rng)}, 400, rng);
  const hx::Neurons<B, float> neurons(problem.teacher, problem.cache, problem.loss);
  const hx::StudentSize plain{.parameters = 450, .multiple = 8};
  const Index size = hx::within_budget(neurons, neurons.costs(), plain).footprint();
  BOOST_TEST(size == 24 * 18);
  for (const auto form : {hx::GeneratorForm::reference, hx::GeneratorForm::gated}) {
    hx::StudentSize mixed = plain;
    mixed.generator_share = 0.05;
    mixed.form = form;
    const Block student = hx::within_budget(neurons, neurons.costs(), mixed);
    BOOST_TEST((student.generator->form() == form));
    BOOST_TEST((size - 19 < student.footprint() && student.footprint() <= size));
  }
}

BOOST_AUTO_TEST_SUITE_END()
