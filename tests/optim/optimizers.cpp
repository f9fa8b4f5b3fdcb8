#include <numeric>

#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(optimizers)

using B = support::Backend;
using support::check_error;
using support::relative_error;
using support::values;
using List = std::vector<double>;

template <class T>
struct Two {
  hx::Parameter<B, T> matrix{hx::full<B, T>({1, 1}, 1)};
  hx::Parameter<B, T> vector{hx::full<B, T>({1}, 1)};

  void visit(auto&& member) const {
    member("matrix", matrix);
    member("vector", vector);
  }
};

template <class T>
void add_gradient(const hx::Parameter<B, T>& parameter, double gradient) {
  hx::Tape<B, 2> tape;
  tape.backward(hx::scale(tape, hx::sum(tape, parameter), gradient));
}

BOOST_AUTO_TEST_CASE(adamw_follows_its_formula_and_counts_steps_by_parameter) {
  const Two<double> two;
  hx::AdamW optimizer(two,
                      {.lr = 0.1, .beta1 = 0.5, .beta2 = 0.75, .eps = 0.25, .weight_decay = 2});
  add_gradient(two.matrix, 1);
  optimizer.step();
  BOOST_TEST(relative_error(two.matrix, List{0.8 - 0.1 / 1.25}) < 1e-14);
  BOOST_TEST(values(two.vector) == List{1});  // no gradient: no decay

  optimizer.zero_grad();
  add_gradient(two.matrix, 0);  // a zero gradient: m = ¼, v = 3/16
  add_gradient(two.vector, 1);
  optimizer.step();
  BOOST_TEST(relative_error(two.matrix, List{0.72 * 0.8 - 0.1 / 3 / (std::sqrt(3.0 / 7) + 0.25)}) <
             1e-14);
  BOOST_TEST(relative_error(two.vector, List{0.72}) < 1e-14);
}

BOOST_AUTO_TEST_CASE(groups_set_decay_and_rate) {
  const Two<double> two;
  hx::AdamW optimizer(two,
                      {.lr = 1,
                       .eps = 0,
                       .weight_decay = 2,
                       .groups = {{.matches = hx::is_vector, .weight_decay = 0, .lr_scale = 3}}});
  optimizer.set_lr(0.1);
  add_gradient(two.matrix, 1);
  add_gradient(two.vector, -1);
  optimizer.step();
  BOOST_TEST(relative_error(two.matrix, List{0.7}) < 1e-14);
  BOOST_TEST(relative_error(two.vector, List{1.3}) < 1e-14);
}

BOOST_AUTO_TEST_CASE(bfloat16_keeps_small_steps_and_notices_new_weights) {
  const Two<hx::bfloat16> two;
  hx::AdamW optimizer(two, {.lr = 1e-4, .weight_decay = 0});
  add_gradient(two.vector, 1);
  for (int step = 0; step < 100; ++step) optimizer.step();
  BOOST_TEST(values(two.vector) == List{0.98828125});
  two.vector.value().assign(hx::full<B, hx::bfloat16>({1}, 4));
  optimizer.step();
  BOOST_TEST(values(two.vector) == List{4});
}

BOOST_AUTO_TEST_CASE(lean_adamw_is_right_on_average) {
  const hx::Parameter<B, hx::bfloat16> weights(hx::full<B, hx::bfloat16>({2000}, 1));
  hx::AdamW optimizer(weights, {.lr = 1e-4, .weight_decay = 0, .lean = true});
  add_gradient(weights, 1);
  for (int step = 0; step < 100; ++step) optimizer.step();
  const List result = values(weights);
  // Each weight is off by about 0.006, so their mean by 0.00014.
  BOOST_TEST(std::abs(std::accumulate(result.begin(), result.end(), 0.0) / 2000 - 0.99) < 5e-4);

  struct Types final : hx::detail::OptimizerState {
    std::vector<hx::DType> seen;
    void add(const std::string& /*name*/, const hx::detail::AnyTensor& tensor) override {
      seen.push_back(tensor.dtype);
    }
    void add(const std::string& /*name*/, hx::Index* /*counter*/) override {}
  } types;
  expose_state(optimizer, types);
  BOOST_TEST((types.seen == std::vector(2, hx::DType::bf16)));  // two moments, and no master
}

BOOST_AUTO_TEST_CASE_TEMPLATE(sgd_has_momentum_and_decay, T, support::Scalars) {
  const Two<T> two;
  hx::SGD optimizer(two, {.lr = 0.25, .momentum = 0.5, .weight_decay = 1});
  add_gradient(two.vector, 2);
  optimizer.step();  // the velocity is 3
  BOOST_TEST(values(two.vector) == List{0.25});
  optimizer.step();  // 1.5 + 2 + 0.25
  BOOST_TEST(values(two.vector) == List{-0.6875});
}

BOOST_AUTO_TEST_CASE_TEMPLATE(clipping_is_global_and_returns_the_norm_before, T, support::Scalars) {
  const Two<T> two;
  BOOST_TEST(double{hx::clip_grad_norm(two, 1)} == 0);
  add_gradient(two.matrix, 3);
  add_gradient(two.vector, -4);
  const hx::GradientNorm first = hx::clip_grad_norm(two, 6);
  BOOST_TEST(values(two.vector.grad()) == List{-4});
  BOOST_TEST(double{hx::clip_grad_norm(two, 1)} == 5);
  BOOST_TEST(relative_error(two.matrix.grad(), List{3 / (5 + 1e-6)}) < support::tolerance<T>(4e-3));
  BOOST_TEST(hx::clip_grad_norm(two, 1) < 1.01);
  BOOST_TEST(double{first} == 5);
  add_gradient(two.vector, HUGE_VAL);
  BOOST_TEST(!std::isfinite(double{hx::clip_grad_norm(two, 1)}));
}

BOOST_AUTO_TEST_CASE(a_frozen_parameter_has_no_state_until_it_thaws) {
  Two<hx::bfloat16> two;
  two.matrix.set_frozen(true);
  add_gradient(two.vector, 1);
  const hx::Index before = hx::allocation_count();
  hx::AdamW optimizer(two, {.lr = 0.25, .weight_decay = 0});
  optimizer.step();
  BOOST_TEST(hx::allocation_count() - before == 3);  // one master and two moments
  two.matrix.set_frozen(false);
  add_gradient(two.matrix, 1);
  optimizer.step();
  BOOST_TEST(values(two.matrix) == List{0.75});
}

BOOST_AUTO_TEST_CASE(schedules_warm_up_and_decay) {
  const hx::CosineSchedule cosine{.lr = 1, .warmup_steps = 4, .steps = 14, .final_lr = 0.2};
  const List rates{cosine(0), cosine(3), cosine(4), cosine(9), cosine(14), cosine(99)};
  BOOST_TEST(relative_error(rates, List{0.25, 1, 1, 0.6, 0.2, 0.2}) < 1e-14);
  const hx::WarmupSchedule warmup{.lr = 1, .warmup_steps = 4};
  BOOST_TEST((List{warmup(1), warmup(50)}) == (List{0.5, 1}));
}

BOOST_AUTO_TEST_CASE(bad_settings_are_named) {
  const Two<float> two;
  check_error([&] { hx::AdamW(two, {.lr = -1}); }, {"AdamW", "lr", "-1"});
  check_error([&] { hx::AdamW(two, {.beta2 = 1}); }, {"beta2", "[0, 1)"});
  check_error([&] { hx::AdamW(two).set_lr(NAN); }, {"lr", "nan"});
  check_error([&] { hx::SGD(two, {.groups = {{.lr_scale = 2}}}); }, {"SGD", "matches"});
  check_error([&] { hx::clip_grad_norm(two, -1); }, {"max_norm", "-1"});
  check_error([&] { return hx::CosineSchedule{.lr = 1}(0); }, {"steps", "0"});
}

BOOST_AUTO_TEST_SUITE_END()
