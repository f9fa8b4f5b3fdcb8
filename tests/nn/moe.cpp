#include <numeric>

#include "support/gradient_check.hpp"

BOOST_AUTO_TEST_SUITE(moe)

using B = support::Backend;
using hx::Index;
using support::check_error;
using support::relative_error;
using support::values;
using List = std::vector<double>;
using Moe = hx::MoEFeedForward<B, double>;
using Loads = std::vector<Index>;

List times(const hx::Linear<B, double>& layer, const List& x) {
  const List weights = values(layer.weight);
  List y(weights.size() / x.size());
  for (std::size_t i = 0; i < weights.size(); ++i) y[i / x.size()] += weights[i] * x[i % x.size()];
  return y;
}

List plain_expert(const hx::MoEExpert<B, double>& expert, const List& x) {
  List hidden = times(expert.fc1, x);
  const List third = expert.fc3 ? times(*expert.fc3, x) : List{};
  for (std::size_t i = 0; i < hidden.size(); ++i) {
    hidden[i] *= expert.fc3 ? third[i] / (1 + std::exp(-hidden[i]))
                            : (1 + std::erf(hidden[i] / std::sqrt(2))) / 2;
  }
  return times(expert.fc2, hidden);
}

double total(const List& list) { return std::accumulate(list.begin(), list.end(), 0.0); }

/// The layer by its formulas, a token at a time.
struct Plain {
  List output;
  double router_loss = 0;
  Loads loads;

  Plain(const Moe& moe, const hx::MoEFeedForwardOptions& options, const List& input)
      : loads(options.num_experts) {
    const hx::RoutingOptions& routing = options.routing;
    const Index width = options.n_embd;
    const auto experts = static_cast<double>(options.num_experts);
    const auto tokens = static_cast<double>(input.size()) / static_cast<double>(width);
    const List bias = moe.router.bias ? values(*moe.router.bias) : List(loads.size());
    List mean_probability(loads.size());
    for (auto first = input.begin(); first != input.end(); first += width) {
      const List x(first, first + width);
      List scores = times(moe.router.gate, x);
      double sum_exp = 0;
      for (const double logit : scores) {
        sum_exp += std::exp(logit);
        router_loss += routing.logit_loss * logit * logit / (tokens * experts);
      }
      router_loss += routing.z_loss * std::pow(std::log(sum_exp), 2) / tokens;
      for (double& s : scores)
        s = routing.sigmoid_scores ? 1 / (1 + std::exp(-s)) : std::exp(s) / sum_exp;
      for (std::size_t e = 0; e < scores.size(); ++e)
        mean_probability[e] += scores[e] / total(scores) / tokens;

      std::vector<int> chosen(scores.size());
      std::iota(chosen.begin(), chosen.end(), 0);
      std::sort(chosen.begin(), chosen.end(),
                [&](int a, int b) { return scores[a] + bias[a] > scores[b] + bias[b]; });
      chosen.resize(options.top_k);
      double divisor = 1e-6;
      for (const int e : chosen) divisor += scores[e];

      List y = moe.shared_experts ? plain_expert(*moe.shared_experts, x) : List(width);
      for (const int e : chosen) {
        ++loads[e];
        const List part = plain_expert(moe.experts[e], x);
        for (Index i = 0; i < width; ++i)
          y[i] += part[i] * scores[e] / (routing.renormalize ? divisor : 1);
      }
      output.insert(output.end(), y.begin(), y.end());
    }
    for (std::size_t e = 0; e < loads.size(); ++e) {
      const double share =
          static_cast<double>(loads[e]) / (tokens * static_cast<double>(options.top_k));
      router_loss += routing.balance_loss * experts * share * mean_probability[e];
    }
  }
};

std::vector<hx::MoEFeedForwardOptions> every_option() {
  std::vector all(
      9, hx::MoEFeedForwardOptions{.n_embd = 3, .dropout = 0, .experts = {.hidden_mult = 1}});
  all[1].routing.balance_loss = 0.7;
  all[2].routing.z_loss = 0.3;
  all[3].routing.sigmoid_scores = true;
  all[4].experts.shared = 2;
  all[5].experts.gated = true;
  all[6].routing.renormalize = false;
  all[6].top_k = 1;
  all[7].top_k = 4;
  all[8].routing = {
      .balance_loss = 0.7, .z_loss = 0.3, .renormalize = false, .sigmoid_scores = true};
  all[8].experts = {.gated = true, .shared = 2, .hidden = 5};
  return all;
}

BOOST_AUTO_TEST_CASE(every_option_matches_its_formula_and_passes_the_gradient_check) {
  hx::Rng rng(1);
  for (const auto& options : every_option()) {
    Moe moe(options, rng);
    if (moe.router.bias) moe.router.bias = hx::randn<B, double>({4}, rng, 0.3);
    auto inputs = support::scramble(moe, rng);
    const auto x = inputs.emplace_back(support::random_weights({2, 4, 3}, rng));

    const Plain plain(moe, options, values(x));
    const auto routed = moe(x.value());
    BOOST_TEST(relative_error(routed.output, plain.output) < 1e-12);
    BOOST_TEST(relative_error(routed.router_loss, List{plain.router_loss}) < 1e-12);
    BOOST_TEST(routed.loads == plain.loads);
    BOOST_TEST(relative_error(moe.experts[0](x.value().reshape({8, 3}).slice(0, 1)),
                              plain_expert(moe.experts[0],
                                           {values(x)[0], values(x)[1], values(x)[2]})) < 1e-12);

    support::check_gradients(inputs, [&](support::Recorder& tape) {
      tape.set_training(false);  // or the bias moves
      const auto out = moe(tape, x);
      BOOST_CHECK(tape.size() <= Moe::tape_nodes);
      return hx::add(tape, out.output, out.router_loss);
    });
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(identical_tokens_on_a_tape_full_of_nans, T, support::Scalars) {
  hx::Rng rng(2);
  const hx::MoEFeedForward<B, T> moe({.n_embd = 6, .dropout = 0}, rng);
  moe.router.gate.weight.value().assign(hx::zeros<B, T>({4, 6}));  // ties: the lowest index wins
  hx::AdamW optimizer(moe);
  hx::Tape<B, hx::MoEFeedForward<B, T>::tape_nodes + 2> tape;
  for (const double value : {double{NAN}, 1.0}) {
    tape.clear();
    optimizer.zero_grad();
    const auto routed = moe(tape, hx::full<B, T>({8, 6}, value));
    tape.backward(hx::add(tape, hx::sum(tape, routed.output), routed.router_loss));
    BOOST_TEST(routed.loads == (Loads{8, 8, 0, 0}));
    BOOST_TEST(std::isnan(total(values(routed.output))) == std::isnan(value));
  }
  BOOST_TEST(std::isfinite(double{hx::clip_grad_norm(moe, 1)}));
  BOOST_TEST(moe.experts[1].fc1.weight.has_grad());
  BOOST_TEST(!moe.experts[2].fc1.weight.has_grad());
}

BOOST_AUTO_TEST_CASE(the_bias_balances_in_training_only) {
  hx::Rng rng(3);
  const hx::TopKRouter<B, double> router(
      {.n_embd = 2,
       .num_experts = 4,
       .routing = {.logit_loss = 0, .balance_loss = 0.5, .sigmoid_scores = true}},
      rng);
  const hx::Tensor<B, double> x({5, 2});
  const auto routing = router(x);
  BOOST_TEST(values(routing.indices) == (List{0, 1, 0, 1, 0, 1, 0, 1, 0, 1}));
  BOOST_TEST(relative_error(routing.router_loss, List{0.5}) < 1e-12);  // uniform probabilities
  BOOST_TEST(values(*router.bias) == List(4, 0));

  hx::Tape<B, 2 * hx::TopKRouter<B, double>::tape_nodes> tape;
  router(tape, x);
  BOOST_TEST(values(*router.bias) == (List{-1e-3, -1e-3, 1e-3, 1e-3}));
  BOOST_TEST(router(tape, x).loads == (Loads{0, 0, 5, 5}));
}

BOOST_AUTO_TEST_CASE(an_empty_batch_passes_and_mistakes_are_named) {
  hx::Rng rng(4);
  const Moe moe({.n_embd = 3}, rng);
  const auto routed = moe(hx::Tensor<B, double>({2, 0, 3}));
  BOOST_TEST(routed.output.shape() == (hx::Shape{2, 0, 3}));
  BOOST_TEST(routed.router_loss.item() == 0);
  check_error([&] { moe(hx::Tensor<B, double>({2, 6})); }, {"[2, 6]", "3"});
  check_error([&] { Moe({.n_embd = 3, .top_k = 0}, rng); }, {"top_k is 0"});
  check_error([&] { Moe({.n_embd = 3, .top_k = 5}, rng); }, {"top_k is 5", "4"});
}

BOOST_AUTO_TEST_CASE(recomputation_repeats_dropout_and_routing_and_balances_once) {
  using Block = hx::MoEBlock<support::Backend, double>;
  const auto train = [](bool recomputes) {
    hx::Rng rng(9);
    const Block block({.n_embd = 4,
                       .n_head = 2,
                       .block_size = 6,
                       .dropout = 0.3,
                       .routing = {.sigmoid_scores = true, .bias_rate = 0.2}},
                      rng);
    const auto input = hx::randn<support::Backend, double>({2, 6, 4}, rng);
    hx::Tape<support::Backend, 2 * Block::tape_nodes + 3> tape;
    const auto run = [&](const auto& in) {
      return recomputes ? hx::recompute(tape, block, in) : block(tape, in);
    };
    std::vector<std::vector<double>> seen;
    for (int step = 0; step < 2; ++step) {
      tape.clear();
      const auto x = tape.watch(input);
      const auto first = run(x);
      tape.backward(hx::add(tape, hx::sum(tape, run(first.output).output), first.router_loss));
      seen.push_back(x.grad().to_vector());
      seen.push_back(block.moe.value().router.bias.value().to_vector());
    }
    BOOST_TEST((tape.size() == 6U) == recomputes);
    hx::for_each_parameter(block, [&](std::string_view, auto& parameter) {
      if (parameter.has_grad()) seen.push_back(parameter.grad().to_vector());
    });
    return seen;
  };
  BOOST_TEST((train(true) == train(false)));
}

BOOST_AUTO_TEST_SUITE_END()
