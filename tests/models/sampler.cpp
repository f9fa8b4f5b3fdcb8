#include "hyperexpert/micro_deepseek.hpp"
#include "support/check.hpp"

BOOST_AUTO_TEST_SUITE(sampler)

using List = std::vector<double>;

void check_frequencies(const hx::GenerateOptions& options, const List& weights,
                       const List& expected) {
  constexpr int draws = 10'000;
  List logits = weights;
  for (double& logit : logits) logit = std::log(logit);
  hx::Rng rng(1);
  hx::Sampler sample(options);
  List seen(logits.size());
  for (int i = 0; i < draws; ++i) ++seen[sample(logits, rng)];
  for (std::size_t i = 0; i < seen.size(); ++i) {
    const double deviation = std::sqrt(expected[i] * (1 - expected[i]) / draws);
    BOOST_TEST(std::abs(seen[i] / draws - expected[i]) <= 4 * deviation);
  }
}

BOOST_AUTO_TEST_CASE(temperature_top_k_and_top_p) {
  check_frequencies({.top_k = 0}, {1, 4, 2, 3, 0}, {0.1, 0.4, 0.2, 0.3, 0});
  check_frequencies({.temperature = 0.5}, {1, 2}, {0.2, 0.8});
  check_frequencies({.temperature = 0}, {1, 4, 2}, {0, 1, 0});
  check_frequencies({.temperature = 1e-40}, {1, 4, 2}, {0, 1, 0});
  check_frequencies({.top_k = 2}, {2, 4, 2, 1}, {0.25, 0.5, 0.25, 0});  // a tie with the k-th stays
  check_frequencies({.top_k = 1}, {1, 4, 4}, {0, 1, 0});  // but greedy takes the first
  check_frequencies({.top_p = 0.75}, {1, 4, 2, 3}, {0, 4.0 / 9, 2.0 / 9, 3.0 / 9});
  check_frequencies({.top_p = 1e-9}, {1, 4, 2, 3}, {0, 1, 0, 0});
}

BOOST_AUTO_TEST_CASE(mistakes_are_named) {
  hx::Rng rng(1);
  support::check_error([] { hx::Sampler({.top_k = -1}); }, {"top_k", "-1"});
  support::check_error([] { hx::Sampler({.top_p = 0}); }, {"top_p", "(0, 1]"});
  support::check_error([&] { hx::Sampler({})(List{1, NAN}, rng); }, {"not finite"});
}

BOOST_AUTO_TEST_SUITE_END()
