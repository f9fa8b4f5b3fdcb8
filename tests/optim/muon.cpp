#include <numbers>

#include "io/files.hpp"
#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(muon)

using B = support::Backend;

/// Σ values[k] · u_k v_kᵀ, where u_k and v_k are rows of two cosine transforms, and so orthonormal.
std::vector<double> with_singular_values(hx::Index rows, hx::Index columns,
                                         const std::vector<double>& values) {
  const auto basis = [](double k, hx::Index i, hx::Index size) {
    const auto n = static_cast<double>(size);
    return std::sqrt((k > 0 ? 2 : 1) / n) *
           std::cos(std::numbers::pi * k * (static_cast<double>(i) + 0.5) / n);
  };
  std::vector<double> matrix;
  for (hx::Index i = 0; i < rows * columns; ++i) {
    double sum = 0;
    for (double k = 0; const double value : values) {
      sum += value * basis(k, i / columns, rows) * basis(k, i % columns, columns);
      ++k;
    }
    matrix.push_back(sum);
  }
  return matrix;
}

template <class T>
void set_gradient(hx::Parameter<B, T> parameter, const std::vector<double>& values) {
  const auto gradient = hx::cast<T>(hx::Tensor<B, double>(parameter.shape(), values));
  parameter.zero_grad();
  B::copy(parameter.grad_sink().data, gradient.data(), gradient.bytes());
}

// Gradients that share their singular vectors reduce Muon to a formula on each singular value.
BOOST_AUTO_TEST_CASE_TEMPLATE(a_step_maps_each_singular_value_by_the_quintic, T, support::Scalars) {
  const std::vector<std::vector<double>> gradients{{3, 1, 0.5}, {-1, 2, 0.5}, {1, 1, -4}};
  for (const auto& [rows, columns, nesterov] : {std::tuple{3, 37, true}, {37, 3, false}}) {
    const hx::Parameter<B, T> weight(hx::zeros<B, T>({rows, columns}));
    hx::Muon muon(weight, {.lr = 0.1, .weight_decay = 0.5, .momentum = 0.8, .nesterov = nesterov});
    std::vector<double> velocity(3);
    std::vector<double> expected(3);
    for (const std::vector<double>& g : gradients) {
      std::vector<double> direction(3);
      for (const std::size_t k : {0U, 1U, 2U}) {
        velocity[k] = 0.8 * velocity[k] + g[k];
        direction[k] = nesterov ? g[k] + 0.8 * velocity[k] : velocity[k];
      }
      for (const std::size_t k : {0U, 1U, 2U}) {
        double s = direction[k] / std::hypot(direction[0], direction[1], direction[2]);
        for (int i = 0; i < 5; ++i)
          s = 3.4445 * s - 4.775 * std::pow(s, 3) + 2.0315 * std::pow(s, 5);
        expected[k] = 0.95 * expected[k] - 0.1 * 0.2 * std::sqrt(37) * s;
      }
      set_gradient(weight, with_singular_values(rows, columns, g));
      muon.step();
    }
    BOOST_TEST(support::relative_error(weight, with_singular_values(rows, columns, expected)) <
               support::tolerance<T>(6e-2));
  }
}

BOOST_AUTO_TEST_CASE(vectors_and_chosen_matrices_follow_adamw_and_no_step_allocates) {
  const auto make = [] {
    hx::Rng rng(1);
    return std::vector<hx::Parameter<B, float>>{hx::Parameter(hx::randn<B, float>({6}, rng)),
                                                hx::Parameter(hx::randn<B, float>({2, 3}, rng)),
                                                hx::Parameter(hx::randn<B, float>({3, 2}, rng))};
  };
  const auto ours = make();
  const auto theirs = make();
  hx::Muon muon(ours,
                {.use_adamw = [](std::string_view name, const hx::Shape&) { return name == "1"; }});
  hx::AdamW adamw(theirs, {.weight_decay = 0.1});
  for (int step = 0; step < 3; ++step) {
    for (const auto& model : {ours, theirs}) {
      for (const auto& parameter : model) set_gradient(parameter, {1, -2, 3, 0.5, 1.0 * step, 7});
    }
    const hx::Index before = hx::allocation_count();
    muon.step();
    BOOST_TEST((step == 0 || hx::allocation_count() == before));
    adamw.step();
  }
  BOOST_TEST(ours[0].to_vector() == theirs[0].to_vector());
  BOOST_TEST(ours[1].to_vector() == theirs[1].to_vector());
  BOOST_TEST(ours[2].to_vector() != theirs[2].to_vector());
}

BOOST_AUTO_TEST_CASE(a_zero_gradient_only_decays_and_none_does_nothing) {
  const hx::Parameter weight(hx::full<B, float>({1, 2}, 1));
  hx::Muon muon(weight, {.lr = 0.5, .weight_decay = 1});
  muon.step();
  set_gradient(weight, {0, 0});
  muon.step();
  BOOST_TEST(weight.to_vector() == (std::vector{0.5F, 0.5F}));
  support::check_error([&] { hx::Muon(weight, {.momentum = 1}); }, {"Muon", "momentum", "1"});
}

BOOST_FIXTURE_TEST_CASE(a_checkpoint_resumes_to_the_same_bits, files::Folder) {
  using Weight = hx::Parameter<B, hx::bfloat16>;
  const std::vector first{Weight(hx::randn<B, hx::bfloat16>({2, 3}, rng))};
  const std::vector second{Weight(hx::zeros<B, hx::bfloat16>({2, 3}))};
  const auto train = [](const std::vector<Weight>& model, hx::Muon& muon, double sign) {
    for (int step = 0; step < 10; ++step) {
      set_gradient(model[0], {1, sign, 3, 0.5, sign * step, 7});
      muon.step();
    }
  };
  hx::Muon original(first, {.lr = 0.01});
  hx::Muon resumed(second);
  train(first, original, 1);
  hx::save_checkpoint(folder / "muon", first, original, {});
  hx::load_checkpoint(folder / "muon", second, resumed);
  train(first, original, -1);
  train(second, resumed, -1);
  BOOST_TEST(support::values(first[0]) == support::values(second[0]));
}

BOOST_AUTO_TEST_SUITE_END()
