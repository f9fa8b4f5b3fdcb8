#include <limits>
#include <numeric>

#include "support/check.hpp"

BOOST_AUTO_TEST_SUITE(numbers)

using support::check_error;

BOOST_AUTO_TEST_CASE(bfloat16_rounds_to_nearest_even_and_keeps_specials) {
  const auto rounded = [](float x) { return static_cast<double>(hx::bfloat16(x)); };
  BOOST_TEST(rounded(1 + 0x1p-8F) == 1);
  BOOST_TEST(rounded(1 + 0x3p-8F) == 1 + 0x1p-6);
  BOOST_TEST(rounded(1 + 0x1.01p-8F) == 1 + 0x1p-7);
  BOOST_TEST(rounded(-0.99F) == -0.98828125);
  BOOST_TEST(std::isinf(rounded(std::numeric_limits<float>::max())));
  for (const std::uint32_t nan : {0x7f800001U, 0xffffffffU}) {
    BOOST_TEST(std::isnan(rounded(hx::detail::bit_cast<float>(nan))));
  }
}

BOOST_AUTO_TEST_CASE(float_formulas_match_the_standard_library) {
  double worst_exp = 0;
  double worst_root = 0;
  for (int i = -7900; i <= 8700; ++i) {
    const float x = static_cast<float>(i) / 100;
    const float y = std::exp(x);
    worst_exp = std::max(worst_exp, std::abs(hx::detail::exponential(x) / std::exp(double{x}) - 1));
    worst_root =
        std::max(worst_root, std::abs(hx::detail::square_root(y) / std::sqrt(double{y}) - 1));
  }
  BOOST_TEST(worst_exp < 3e-7);
  BOOST_TEST(worst_root < 1.2e-7);
  BOOST_TEST(hx::detail::exponential(0.0F) == 1);
  BOOST_TEST(hx::detail::exponential(-HUGE_VALF) == 0);
  BOOST_TEST(std::isnan(hx::detail::exponential(NAN)));
  BOOST_TEST(hx::detail::square_root(0.0F) == 0);
  BOOST_TEST(hx::detail::square_root(HUGE_VALF) == HUGE_VALF);
}

BOOST_AUTO_TEST_CASE(shapes_count_in_64_bits_and_refuse_nonsense) {
  BOOST_TEST((hx::Shape{55'189, 38'912}.size()) == 2'147'514'368);
  BOOST_TEST(hx::Shape{}.size() == 1);
  BOOST_TEST((hx::Shape{2, 0, 3}.rows()) == 0);
  BOOST_TEST((hx::Shape{2, 3}.with(-1, 5).appended(7)) == (hx::Shape{2, 5, 7}));
  check_error([] { return hx::Shape{2, -1}; }, {"[2, -1]", "negative"});
  check_error([] { return hx::Shape{1LL << 40, 0, 1LL << 40}; }, {"2^56"});
  check_error([] { return hx::Shape{1, 1, 1, 1, 1, 1, 1, 1, 1}; }, {"9 dimensions"});
  check_error([] { return hx::Shape{2}[1]; }, {"no axis 1"});
}

BOOST_AUTO_TEST_CASE(the_generator_repeats_and_resumes) {
  // SplitMix64's published first output from state 0.
  hx::Rng rng;
  rng.set_state(0);
  BOOST_TEST(rng.next() == 0xe220a8397b1dcdafULL);
  BOOST_TEST(hx::Rng(1).next() != hx::Rng(2).next());

  hx::Rng resumed;
  resumed.set_state(rng.state());
  BOOST_TEST(resumed.normal() == rng.normal());

  std::vector<int> ordered(50);
  std::iota(ordered.begin(), ordered.end(), 0);
  std::vector<int> shuffled = ordered;
  rng.shuffle(shuffled);
  BOOST_TEST((shuffled != ordered));
  BOOST_TEST(std::is_permutation(shuffled.begin(), shuffled.end(), ordered.begin()));
}

BOOST_AUTO_TEST_SUITE_END()
