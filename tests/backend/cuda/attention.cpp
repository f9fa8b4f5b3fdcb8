// Attention in blocks, against the formulas.

#include "support/backend.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

BOOST_AUTO_TEST_SUITE(gpu_attention)

using Gpu = hx::CublasGpu;
using hx::Index;
using hx::detail::cuda::BlockLimits;
using support::values;

struct Case {
  Index batch;
  Index heads;
  Index head_dim;
  Index queries;
  Index keys;
  Index group = 1;
  Index window = 0;
  Index spare_keys = 0;
  Index example = 0;  // the length of packed examples, in the first sequence; one more in each next
  bool drops = false;
  BlockLimits limits{};

  Index position(Index sequence, Index query) const { return query % (example + sequence); }
  hx::detail::DropoutMask mask() const {
    return drops ? hx::detail::DropoutMask{7, 1 << 28, 4.0 / 3} : hx::detail::DropoutMask{};
  }
};

using Arrays = std::array<std::vector<double>, 4>;

/// Adds to out, dq, dk and dv by the formulas, a query at a time.
void attend_plainly(const Case& c, const Arrays& in, Arrays& results) {
  const auto& [q, k, v, d_out] = in;
  auto& [out, dq, dk, dv] = results;
  const Index dim = c.head_dim;
  const double scale = 1 / std::sqrt(static_cast<double>(dim));
  for (Index row = 0; row < c.batch * c.heads * c.queries; ++row) {
    const Index sequence = row / c.queries / c.heads;
    const Index head = row / c.queries % c.heads;
    const Index query = row % c.queries;
    const Index i = ((sequence * c.queries + query) * c.heads + head) * dim;
    const auto place = [&](Index key) {
      return ((sequence * (c.keys + c.spare_keys) + key) * c.heads + head) / c.group * dim;
    };
    const Index end = query + c.keys - c.queries + 1;
    Index seen = c.window > 0 ? std::min(end, c.window) : end;
    if (c.example > 0) seen = std::min(seen, c.position(sequence, query) + 1);
    std::vector<double> p(end), dp(end);
    for (Index key = end - seen; key < end; ++key) {
      p[key] = std::exp(scale * std::inner_product(&q[i], &q[i] + dim, &k[place(key)], 0.0));
      dp[key] = c.mask().factor<double>(row, key) *
                std::inner_product(&d_out[i], &d_out[i] + dim, &v[place(key)], 0.0);
    }
    const double total = std::accumulate(p.begin(), p.end(), 0.0);
    const double mean = std::inner_product(p.begin(), p.end(), dp.begin(), 0.0) / total;
    for (Index key = end - seen; key < end; ++key) {
      const Index j = place(key);
      const double weight = p[key] / total * c.mask().factor<double>(row, key);
      const double ds = p[key] / total * (dp[key] - mean) * scale;
      for (Index d = 0; d < dim; ++d) {
        out[i + d] += weight * v[j + d];
        dv[j + d] += weight * d_out[i + d];
        dq[i + d] += ds * k[j + d];
        dk[j + d] += ds * q[i + d];
      }
    }
  }
}

/// With spare keys the gradients add to zeros, since nothing writes the spare rows.
template <class T>
void check(const Case& c) {
  BOOST_TEST_INFO_SCOPE(c.batch << " sequences, " << c.heads << " heads of " << c.head_dim << ", "
                                << c.queries << " queries, " << c.keys << " keys");
  hx::Rng rng(4);
  const auto q = hx::randn<Gpu, T>({c.batch, c.queries, c.heads, c.head_dim}, rng);
  const auto k =
      hx::randn<Gpu, T>({c.batch, c.keys + c.spare_keys, c.heads / c.group, c.head_dim}, rng);
  const auto v = hx::randn<Gpu, T>(k.shape(), rng);
  const auto d_out = hx::randn<Gpu, T>(q.shape(), rng);
  const bool adds = c.spare_keys > 0;
  const auto like = [&](const auto& x) {
    return adds ? hx::zeros<Gpu, T>(x.shape()) : x.uninitialized(x.shape());
  };
  hx::Tensor<Gpu, T> results[] = {like(q), like(q), like(k), like(k)};
  auto log_sum = hx::Tensor<Gpu, hx::Wide<T>>::uninitialized({c.batch, c.heads, c.queries});
  std::vector<std::int32_t> places;
  for (Index i = 0; c.example > 0 && i < c.batch * c.queries; ++i)
    places.push_back(static_cast<std::int32_t>(c.position(i / c.queries, i % c.queries)));
  const hx::Tensor<Gpu, std::int32_t> positions({std::ssize(places)}, places);

  const hx::detail::cuda::BlockedAttention<T> attention(
      {.batch = c.batch,
       .heads = c.heads,
       .head_dim = c.head_dim,
       .queries = c.queries,
       .keys = c.keys,
       .q = q.data(),
       .k = k.data(),
       .v = v.data(),
       .out = results[0].mutable_data(),
       .log_sum = log_sum.mutable_data(),
       .mask = c.mask(),
       .group = c.group,
       .window = c.window,
       .spare_keys = c.spare_keys,
       .positions = c.example > 0 ? positions.data() : nullptr},
      c.limits);
  attention.forward();
  attention.backward(d_out.data(), {results[1].mutable_data(), adds},
                     {results[2].mutable_data(), adds}, {results[3].mutable_data(), adds});

  Arrays expected;
  for (std::size_t i = 0; i < 4; ++i) expected[i].resize(results[i].size());
  attend_plainly(c, {values(q), values(k), values(v), values(d_out)}, expected);
  for (std::size_t i = 0; i < 4; ++i)
    BOOST_TEST(support::relative_error(results[i], expected[i]) < support::tolerance<T>(1e-2));
}

BOOST_AUTO_TEST_CASE_TEMPLATE(it_agrees_with_the_formulas, T, support::Scalars) {
  const Case cases[] = {
      {2, 3, 5, 7, 7, 1, 0, 0, 0, true},
      {1, 1, 8, 67, 67},
      {1, 2, 33, 1, 40},
      {1, 1, 4, 35, 70, 1, 0, 0, 0, true, {.queries = 16}},
      {1, 1, 131, 3, 4},
      {0, 2, 4, 3, 3},
      {1, 2, 3, 2, 300, 2},                                 // a row takes a whole block
      {3, 4, 8, 5, 9, 2, 0, 3, 0, false, {.queries = 2}},   // more sequences than key heads
      {2, 6, 3, 11, 11, 2, 4, 0, 0, true, {.queries = 4}},  // and fewer, with a window
      {5, 2, 4, 7, 7, 2, 0, 0, 3, false, {.scores = 224}},  // two sequences to a block
      {2, 2, 4, 9, 9, 1, 3, 0, 4, true, {.scores = 1}},     // one query to a block
  };
  for (const Case& c : cases) check<T>(c);
}

#ifdef HX_EMULATED_CUDA

// Two products forward and five backward, each over the keys that a block sees.
BOOST_AUTO_TEST_CASE(all_products_are_cublass_and_none_is_of_keys_that_no_query_sees) {
  const auto multiply_adds = [](Index window) {
    const long before = emulator::counts.batched_multiply_adds;
    check<float>({2, 4, 8, 12, 12, 2, window, 0, 0, false, {.queries = 4}});
    return emulator::counts.batched_multiply_adds - before;
  };
  constexpr Index for_each_key = Index{7} * 2 * 4 * 8 * 4;
  BOOST_TEST(multiply_adds(0) == for_each_key * (4 + 8 + 12));
  BOOST_TEST(multiply_adds(2) == for_each_key * (4 + 5 + 5));
}

#endif

BOOST_AUTO_TEST_SUITE_END()
