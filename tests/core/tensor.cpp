#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(tensor)

using B = support::Backend;
using Floats = hx::Tensor<B, float>;
using support::check_error;
using support::values;

BOOST_AUTO_TEST_CASE(handles_share_and_clones_do_not) {
  const Floats a({3, 2}, {1, 2, 3, 4, 5, 6});
  const Floats copy = a.clone();
  const auto version = a.version();
  a.slice(1, 2).assign(Floats({1, 2}, {7, 8}));
  BOOST_TEST(values(a.reshape({6})) == (std::vector<double>{1, 2, 7, 8, 5, 6}));
  BOOST_TEST(values(copy) == (std::vector<double>{1, 2, 3, 4, 5, 6}));
  BOOST_TEST(a.version() > version);
  BOOST_TEST(values(Floats({2})) == (std::vector<double>{0, 0}));
  BOOST_TEST(Floats().to_vector().empty());
  BOOST_TEST(values(hx::copy_to<hx::EigenCpu>(hx::cast<hx::bfloat16>(a))) == values(a));
}

BOOST_AUTO_TEST_CASE(mistakes_are_named) {
  const Floats a({2, 3});
  check_error([] { return Floats({2, 2}, {1, 2, 3}); }, {"[2, 2]", "3 values"});
  check_error([&] { return a.reshape({4}); }, {"reshape", "[4]"});
  check_error([&] { return a.slice(1, 3); }, {"[1, 3)", "[2, 3]"});
  check_error([&] { return a.item(); }, {"[2, 3]"});
  check_error([&] { a.clone().assign(Floats({6})); }, {"[2, 3]", "[6]"});
}

BOOST_AUTO_TEST_CASE(randn_is_normal_and_the_same_in_every_type) {
  hx::Rng rng(3);
  hx::Rng twin(3);
  const auto drawn = values(hx::randn<B, double>({40'001}, rng, 2));
  BOOST_TEST(support::relative_error(hx::randn<B, float>({40'001}, twin, 2), drawn) < 1e-7);
  double moments[3] = {};
  for (const double x : drawn) {
    moments[0] += x / 40'001;
    moments[1] += x * x / 40'001;
    moments[2] += x * x * x * x / 40'001;
  }
  BOOST_TEST(std::abs(moments[0]) < 0.04);
  BOOST_TEST(std::abs(moments[1] - 4) < 0.12);
  BOOST_TEST(std::abs(moments[2] - 48) < 3.2);
}

BOOST_AUTO_TEST_SUITE_END()
