#include "support/check.hpp"

BOOST_AUTO_TEST_SUITE(sparse_products)

using B = hx::EigenCpu;

/// The output and the four gradients, taken twice so that the second adds to the first.
template <class T>
std::vector<std::vector<double>> results(const std::vector<hx::Parameter<B, T>>& in, hx::Index k,
                                         bool sparse) {
  hx::Tape<B, 4> tape;
  const auto y = sparse
                     ? hx::gated_expert(tape, in[0], in[1], in[2], in[3], k)
                     : hx::gated_expert(tape, in[0], hx::keep_top_k(tape, in[1], k), in[2], in[3]);
  const auto loss = hx::sum(tape, hx::multiply(tape, y, in[0].value()));
  for (auto input : in) input.zero_grad();
  for (int pass = 0; pass < 2; ++pass) tape.backward(loss);
  std::vector<std::vector<double>> all{support::values(y)};
  for (const auto& input : in) all.push_back(support::values(input.grad()));
  return all;
}

BOOST_AUTO_TEST_CASE_TEMPLATE(agree_with_plain_products_on_any_cpu, T, support::Scalars) {
  const hx::CpuIsa best = hx::cpu_isa();
  const int threads = hx::cpu_threads();
  hx::Rng rng(1);
  struct Sizes {
    hx::Index tokens, d, c, r, k;
  };
  // One token, as in decoding; ragged tiles; and several slabs for each of three threads.
  for (const auto [tokens, d, c, r, k] :
       {Sizes{1, 1101, 40, 5, 5}, Sizes{23, 67, 35, 6, 8}, Sizes{21, 1700, 8, 4, 2}}) {
    std::vector<hx::Parameter<B, T>> in;
    for (const hx::Shape& shape : {hx::Shape{tokens, d}, {tokens, c}, {r * c, d}, {r * c, d}})
      in.emplace_back(hx::randn<B, T>(shape, rng));
    const auto expected = results(in, k, false);
    for (const auto& [isa, count] :
         {std::pair{hx::CpuIsa::portable, 1}, {hx::CpuIsa::avx2, 2}, {best, 3}}) {
      hx::limit_cpu_isa(isa);
      hx::set_cpu_threads(count);
      const auto found = results(in, k, true);
      for (std::size_t i = 0; i < found.size(); ++i)
        BOOST_TEST(support::distance(found[i], expected[i]) < support::tolerance<T>(1.5e-2));
    }
    hx::set_cpu_threads(threads);
  }
}

BOOST_AUTO_TEST_SUITE_END()
