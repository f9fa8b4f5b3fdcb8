#include "support/products.hpp"

#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(products)

BOOST_AUTO_TEST_CASE_TEMPLATE(a_list_of_small_and_empty_products, Types, support::ProductTypes) {
  using T = typename Types::first_type;
  using Out = typename Types::second_type;
  hx::Rng rng(11);
  std::vector<support::ProductCase<support::Backend, T, Out>> cases;
  std::vector<hx::Product<T, Out>> list;
  for (int i = 0; i < 150; ++i) {
    const hx::Index m = rng.below(12);
    const hx::Index n = rng.below(12);
    list.push_back(cases.emplace_back(m, n, rng.below(6), rng).product);
  }
  hx::run<support::Backend>(hx::Products<T, Out>{list});
  for (const auto& each : cases) each.check("the list");
}

BOOST_AUTO_TEST_SUITE_END()
