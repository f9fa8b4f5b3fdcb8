// The GPU's kernels against plain loops, at sizes on both sides of a warp and a block.

#include "support/backend.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "hyperexpert/ops/head_loss.hpp"
#include "hyperexpert/ops/top_codes.hpp"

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

// Gemma's head and 4,096 tokens.
BOOST_AUTO_TEST_CASE(a_heads_gradient_is_read_and_written_four_times_in_a_step) {
  const auto passes = []<class B>(B /*tag*/, const hx::HeadLossOptions& options, bool trains) {
    return 4096 / hx::detail::head_chunk<B>(options, 262144, 2816, trains);
  };
  BOOST_TEST(passes(Gpu{}, {}, true) == 4);
  BOOST_TEST(passes(Gpu{}, {}, false) == 32);
  BOOST_TEST(passes(Gpu{}, {.chunk = 1 << 24}, true) == 64);
  BOOST_TEST(passes(hx::EigenCpu{}, {}, true) == 32);
}

/// Counts the passes over a row.
struct CountingTeam : hx::detail::cuda::Team {
  std::int32_t* passes;

  template <class F>
  __device__ RankedByte ranked_byte(Index n, Index rank, const F& f) const {
    once([&] { ++*passes; });
    return Team::ranked_byte(n, rank, f);
  }
};

template <class T>
struct CountedCut {
  hx::detail::FindCut<T> find;
  std::int32_t* passes;

  __device__ void operator()(hx::detail::cuda::Team /*team*/, Index row) const {
    find(CountingTeam{{}, passes + row}, row);
  }
};

BOOST_AUTO_TEST_CASE_TEMPLATE(a_cut_takes_a_pass_for_each_byte_and_is_the_cpus, T, Scalars) {
  using Cpu = hx::EigenCpu;
  constexpr Index c = 700;
  hx::Rng rng(10);
  std::vector<T> codes;
  for (Index i = 0; i < 3 * c; ++i) {
    const double value =
        rng.normal();  // a row as it comes, one with ties, and one that is all ties
    codes.push_back(static_cast<T>(i < c ? value : i < 2 * c ? std::round(value) : -1));
  }
  const hx::Tensor<Gpu, T> z({3, c}, codes);
  auto cuts = hx::Tensor<Gpu, double>::uninitialized({3, 2});
  for (const Index k : {1, 257, 600, 700}) {
    BOOST_TEST_INFO_SCOPE("k = " << k);
    hx::Tensor<Gpu, std::int32_t> passes({3});
    auto* room = reinterpret_cast<hx::detail::Cut<T>*>(cuts.mutable_data());
    hx::for_each_row<Gpu>(3, c, CountedCut<T>{{c, k, z.data(), room}, passes.mutable_data()});
    for (const std::int32_t count : passes.to_vector())
      BOOST_TEST((count >= 1 && count <= int{sizeof(T)} + 2));
    hx::Recorder<Gpu> gpu;
    hx::Recorder<Cpu> cpu;
    BOOST_TEST(values(hx::keep_top_k(gpu, z, k)) ==
               values(hx::keep_top_k(cpu, hx::copy_to<Cpu>(z), k)));
  }
}

BOOST_AUTO_TEST_SUITE_END()
