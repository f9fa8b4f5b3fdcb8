// The GPU's kernels against plain loops, at sizes on both sides of a warp, a block and a tile.

#include "support/backend.hpp"

#include <algorithm>
#include <numeric>

BOOST_AUTO_TEST_SUITE(gpu_kernels)

using Gpu = hx::CublasGpu;
using hx::Index;
using support::relative_error;
using support::values;

using Scalars = support::Scalars;

/// Each row's sum and largest value, and then the row rotated by one, less its first element.
struct Exercise {
  double* data;
  double* rotated;
  double* totals;
  Index width;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    double* x = data + row * width;
    const double first = x[0];
    const double sum = team.sum(width, [&](Index i) { return x[i]; });
    const double top = team.max(width, [&](Index i) { return x[i]; });
    team.for_each(width, [&](Index i) { x[i] -= first; });
    team.for_each(width, [&](Index i) { rotated[row * width + i] = x[(i + 1) % width]; });
    team.once([&] { totals[row] = sum + 10 * top; });
  }
};

BOOST_AUTO_TEST_CASE(teams_of_every_size_agree_with_a_loop) {
  hx::Rng rng(1);
  const Index sizes[][2] = {{1, 1}, {11, 33}, {523, 2}, {3, 256}, {67, 257}, {2, 2100}};
  for (const auto& [rows, width] : sizes) {
    BOOST_TEST_INFO_SCOPE(rows << " x " << width);
    auto x = hx::randn<Gpu, double>({rows, width}, rng);
    const std::vector<double> in = x.to_vector();
    std::vector<double> expected_rotated;
    std::vector<double> expected_totals;
    for (auto row = in.begin(); row != in.end(); row += width) {
      for (Index i = 0; i < width; ++i) expected_rotated.push_back(row[(i + 1) % width] - row[0]);
      expected_totals.push_back(std::accumulate(row, row + width, 0.0) +
                                10 * *std::max_element(row, row + width));
    }
    auto rotated = x.uninitialized({rows, width});
    auto totals = x.uninitialized({rows});
    hx::for_each_row<Gpu>(
        rows, width,
        Exercise{x.mutable_data(), rotated.mutable_data(), totals.mutable_data(), width});
    BOOST_TEST(relative_error(rotated, expected_rotated) == 0);
    BOOST_TEST(relative_error(totals, expected_totals) < 1e-12);
  }
}

BOOST_AUTO_TEST_CASE(a_batch_reaches_every_part_and_skips_empty_ones) {
  using Fill = hx::detail::Fill<double>;
  using Body = hx::detail::Elements<Gpu, Fill>;
  std::vector<hx::Tensor<Gpu, double>> tensors;
  std::vector<hx::Rows<Body>> parts;
  for (const Index size : {0, 1, 0, 0, 5000, 2048, 7, 0}) {
    double* data = tensors.emplace_back(hx::Shape{size}).mutable_data();
    parts.push_back(hx::detail::elements<Gpu>(size, Fill{data, static_cast<double>(size)}));
  }
  hx::run<Gpu>(hx::RowsBatch<Body>{parts});
  hx::run<Gpu>(hx::RowsBatch<Body>{});
  for (const auto& tensor : tensors) {
    const auto size = static_cast<std::size_t>(tensor.size());
    BOOST_TEST(tensor.to_vector() == std::vector<double>(size, static_cast<double>(size)));
  }
}

enum class Addend : std::uint8_t { none, apart, in_place };

template <class T, class Out>
void check_product(Index m, Index n, Index k, bool flip_a, bool flip_b, bool biased, Addend adds) {
  BOOST_TEST_INFO_SCOPE(m << " x " << n << " x " << k << ", transposed " << flip_a << flip_b
                          << ", bias " << biased << ", addend " << static_cast<int>(adds));
  hx::Rng rng(2);
  // The rows are padded, so that a stride is never a size.
  const auto a = hx::randn<Gpu, T>(flip_a ? hx::Shape{k, m + 3} : hx::Shape{m, k + 3}, rng);
  const auto b = hx::randn<Gpu, T>(flip_b ? hx::Shape{n, k + 1} : hx::Shape{k, n + 1}, rng);
  const auto bias = hx::randn<Gpu, T>({n}, rng);
  auto c = hx::randn<Gpu, Out>({m, n + 2}, rng);
  const auto addend = adds == Addend::in_place ? c : hx::randn<Gpu, Out>(c.shape(), rng);
  const Index lda = a.shape().width();
  const Index ldb = b.shape().width();

  const std::vector<double> in[] = {values(a), values(b), values(bias), values(addend)};
  std::vector<double> expected = values(c);
  for (Index i = 0; i < m; ++i) {
    for (Index j = 0; j < n; ++j) {
      double sum = (biased ? in[2][j] : 0) + (adds != Addend::none ? in[3][i * (n + 2) + j] : 0);
      for (Index l = 0; l < k; ++l) {
        sum +=
            in[0][flip_a ? l * lda + i : i * lda + l] * in[1][flip_b ? j * ldb + l : l * ldb + j];
      }
      expected[i * (n + 2) + j] = sum;
    }
  }
  hx::multiply_matrices<Gpu>(hx::Product<T, Out>{m,
                                                 n,
                                                 k,
                                                 {a.data(), lda, flip_a},
                                                 {b.data(), ldb, flip_b},
                                                 c.mutable_data(),
                                                 n + 2,
                                                 adds != Addend::none ? addend.data() : nullptr,
                                                 biased ? bias.data() : nullptr});
  BOOST_TEST(relative_error(c, expected) < support::tolerance<Out>(4e-3));
}

BOOST_AUTO_TEST_CASE_TEMPLATE(products_agree_with_a_loop, T, Scalars) {
  const Index sizes[][3] = {{6, 6, 6}, {5, 7, 19}, {1, 1, 1}, {3, 4, 0}, {0, 4, 3}, {3, 0, 4}};
  for (const auto& [m, n, k] : sizes) {
    for (int form = 0; form < 24; ++form) {
      const auto adds = static_cast<Addend>(form / 8);
      check_product<T, T>(m, n, k, form & 1, form & 2, form & 4, adds);
      if constexpr (!std::same_as<T, hx::Wide<T>>) {
        check_product<T, hx::Wide<T>>(m, n, k, form & 1, form & 2, form & 4, adds);
      }
    }
  }
}

BOOST_AUTO_TEST_CASE_TEMPLATE(small_products_in_one_call_equal_those_made_singly, T, Scalars) {
  hx::Rng rng(8);
  const auto a = hx::randn<Gpu, T>({24, 24}, rng);
  const auto b = hx::randn<Gpu, T>({24, 24}, rng);
  auto together = hx::randn<Gpu, T>({10, 24, 24}, rng);
  auto singly = together.clone();
  const auto list_into = [&](T* c) {
    std::vector<hx::Product<T>> list;
    for (const Index m : {5, 0, 24, 1, 9, 3, 2, 8, 8, 17}) {
      const Index k = m == 9 ? 0 : 24 - m / 2;
      list.push_back({m,
                      17,
                      k,
                      {a.data(), 24, m == 5},
                      {b.data(), 24, m == 3},
                      c,
                      24,
                      m == 24 ? c : nullptr,
                      m == 1 ? b.data() : nullptr});
      c += a.size();
    }
    return list;
  };
  for (const auto& product : list_into(singly.mutable_data())) hx::multiply_matrices<Gpu>(product);
  hx::run<Gpu>(hx::Products<T>{list_into(together.mutable_data())});
  BOOST_TEST(relative_error(together, values(singly)) < support::tolerance<T>(4e-3));
#ifdef HX_EMULATED_CUDA
  BOOST_TEST(emulator::counts.grouped_products.exchange(0) > 0);
#endif
}

/// For rows a and b: their dot product, a b + 1 added to one row, and 2 a + 3 b over another.
template <class T>
struct ArrayLoops {
  Index n;
  const T* a;  // and then b
  T* out;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index /*row*/) const {
    using A = hx::Wide<T>;
    namespace loops = hx::detail;
    const A dot = loops::dot_arrays(team, n, a, a + n);
    team.once([&] { out[2 * n] = static_cast<T>(dot); });
    const auto product = [](A left, A right) { return left * right + 1; };
    loops::map_arrays(team, n, hx::Sink<T>{out, true}, product, a, a + n);
    const auto term = [](Index row) { return [=](A in) { return static_cast<A>(row + 2) * in; }; };
    loops::sum_array_rows(team, 2, n, hx::Sink<T>{out + n}, term, a);
  }
};

BOOST_AUTO_TEST_CASE_TEMPLATE(array_loops_agree_with_a_loop_in_packs_or_not, T, Scalars) {
  hx::Rng rng(9);
  const Index cases[][2] = {{8, 0}, {264, 0}, {2064, 0}, {264, 1}, {263, 0}};
  for (const auto& [n, offset] : cases) {
    BOOST_TEST_INFO_SCOPE(n << " elements, from " << offset);
    const auto in = hx::randn<Gpu, T>({offset + 2 * n}, rng).slice(offset, offset + 2 * n);
    auto out = hx::randn<Gpu, T>({2 * n + 1}, rng);
    const std::vector<double> x = values(in);
    std::vector<double> expected = values(out);
    expected[2 * n] = std::inner_product(x.begin(), x.begin() + n, x.begin() + n, 0.0);
    for (Index i = 0; i < n; ++i) {
      expected[i] += x[i] * x[n + i] + 1;
      expected[n + i] = 2 * x[i] + 3 * x[n + i];
    }
    hx::for_each_row<Gpu>(1, n, ArrayLoops<T>{n, in.data(), out.mutable_data()});
    BOOST_TEST(relative_error(out, expected) < support::tolerance<T>(4e-3));
  }
}

BOOST_AUTO_TEST_CASE(the_sort_is_stable_and_leaves_bad_keys_out) {
  hx::Rng rng(3);
  const Index sizes[][2] = {{0, 3}, {1, 1}, {100, 4}, {300, 7}, {6000, 2500}};
  for (const auto& [size, key_count] : sizes) {
    std::vector<std::int32_t> keys(size);
    for (auto& key : keys) key = static_cast<std::int32_t>(rng.below(key_count + 4) - 2);
    std::vector<std::vector<Index>> runs(key_count);
    for (Index i = 0; i < size; ++i) {
      if (keys[i] >= 0 && keys[i] < key_count) runs[keys[i]].push_back(i);
    }
    std::vector<Index> expected_order;
    std::vector<Index> expected_starts{0};
    for (const auto& run : runs) {
      expected_order.insert(expected_order.end(), run.begin(), run.end());
      expected_starts.push_back(std::ssize(expected_order));
    }
    const hx::Tensor<Gpu, std::int32_t> input({size}, keys);
    auto order = hx::Tensor<Gpu, Index>::uninitialized({size});
    auto starts = order.uninitialized({key_count + 1});
    hx::run<Gpu>(hx::detail::SortByKey{size, key_count, input.data(), order.mutable_data(),
                                       starts.mutable_data()});
    BOOST_TEST(starts.to_vector() == expected_starts);
    BOOST_TEST(order.slice(0, expected_starts.back()).to_vector() == expected_order);
  }
}

/// out, dq, dk and dv by the formulas, a query at a time.
template <class T>
std::vector<std::vector<double>> plain_attention(const hx::detail::Attention<T>& op,
                                                 const std::vector<double> (&in)[4]) {
  const auto& [q, k, v, d_out] = in;
  std::vector<double> out(q.size()), dq(q.size()), dk(k.size()), dv(k.size());
  const Index dim = op.head_dim;
  const double scale = 1 / std::sqrt(static_cast<double>(dim));
  for (Index row = 0; row < op.batch * op.heads * op.queries; ++row) {
    const Index head = row / op.queries;
    const auto place = [&](Index position, Index length) {
      return ((head / op.heads * length + position) * op.heads + head % op.heads) * dim;
    };
    const Index i = place(row % op.queries, op.queries);
    const Index seen = row % op.queries + op.keys - op.queries + 1;
    std::vector<double> p(seen), dp(seen);
    for (Index key = 0; key < seen; ++key) {
      const Index j = place(key, op.keys);
      p[key] = std::exp(scale * std::inner_product(&q[i], &q[i] + dim, &k[j], 0.0));
      dp[key] = op.mask.template factor<double>(row, key) *
                std::inner_product(&d_out[i], &d_out[i] + dim, &v[j], 0.0);
    }
    const double total = std::accumulate(p.begin(), p.end(), 0.0);
    const double mean = std::inner_product(p.begin(), p.end(), dp.begin(), 0.0) / total;
    for (Index key = 0; key < seen; ++key) {
      const Index j = place(key, op.keys);
      const double weight = p[key] / total * op.mask.template factor<double>(row, key);
      const double ds = p[key] / total * (dp[key] - mean) * scale;
      for (Index d = 0; d < dim; ++d) {
        out[i + d] += weight * v[j + d];
        dv[j + d] += weight * d_out[i + d];
        dq[i + d] += ds * k[j + d];
        dk[j + d] += ds * q[i + d];
      }
    }
  }
  return {out, dq, dk, dv};
}

BOOST_AUTO_TEST_CASE_TEMPLATE(attention_agrees_with_the_formulas, T, Scalars) {
  hx::Rng rng(4);
  const Index sizes[][5] = {{2, 3, 5, 7, 7},   {1, 1, 8, 67, 67}, {1, 2, 33, 1, 40},
                            {1, 1, 4, 35, 70}, {1, 1, 131, 3, 4}, {0, 2, 4, 3, 3}};
  for (const auto& [batch, heads, dim, queries, keys] : sizes) {
    BOOST_TEST_INFO_SCOPE("head_dim " << dim << ", " << queries << " queries, " << keys << " keys");
    const auto q = hx::randn<Gpu, T>({batch, queries, heads, dim}, rng);
    const auto k = hx::randn<Gpu, T>({batch, keys, heads, dim}, rng);
    const auto v = hx::randn<Gpu, T>(k.shape(), rng);
    const auto d_out = hx::randn<Gpu, T>(q.shape(), rng);
    hx::Tensor<Gpu, T> results[] = {q.uninitialized(q.shape()), q.uninitialized(q.shape()),
                                    q.uninitialized(k.shape()), q.uninitialized(k.shape())};
    auto log_sum = hx::Tensor<Gpu, hx::Wide<T>>::uninitialized({batch, heads, queries});
    auto delta = log_sum.uninitialized(log_sum.shape());
    const hx::detail::DropoutMask quarter{7, 1 << 28, 4.0 / 3};
    const hx::detail::Attention<T> op{batch,
                                      heads,
                                      dim,
                                      queries,
                                      keys,
                                      q.data(),
                                      k.data(),
                                      v.data(),
                                      results[0].mutable_data(),
                                      log_sum.mutable_data(),
                                      dim < 8 ? quarter : decltype(quarter){}};
    hx::run<Gpu>(op);
    hx::run<Gpu>(hx::detail::AttentionGradient<T>{op,
                                                  d_out.data(),
                                                  delta.mutable_data(),
                                                  {results[1].mutable_data()},
                                                  {results[2].mutable_data()},
                                                  {results[3].mutable_data()}});
    const auto expected = plain_attention(op, {values(q), values(k), values(v), values(d_out)});
    for (std::size_t i = 0; i < 4; ++i) {
      BOOST_TEST(relative_error(results[i], expected[i]) < support::tolerance<T>(1e-2));
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()
