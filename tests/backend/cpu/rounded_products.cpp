// Products that round their factors, against float64, on activations as real models have them.

#include <limits>

#include "support/cpu_kernels.hpp"

BOOST_AUTO_TEST_SUITE(rounded_products)

using B = hx::EigenCpu;
using hx::Index;
namespace cpu = hx::detail::cpu;
using support::needs;

enum class Trouble : std::uint8_t { none, zeros, tiny, huge, channel, token, nan, infinity, count };

/// [count, depth], with the trouble in line 1 or in channel 1.
std::vector<float> lines_with(Trouble trouble, Index count, Index depth, hx::Rng& rng) {
  std::vector<float> all = hx::randn<B, float>({count, depth}, rng).to_vector();
  float* line = all.data() + depth;
  const float factor = trouble == Trouble::zeros   ? 0
                       : trouble == Trouble::tiny  ? 1e-30F
                       : trouble == Trouble::huge  ? 1e30F
                       : trouble == Trouble::token ? 1e4F
                                                   : 1;
  for (Index k = 0; k < depth; ++k) line[k] *= factor;
  for (Index i = 0; i < count && trouble == Trouble::channel; ++i) all[i * depth + 1] *= 1e4F;
  if (trouble == Trouble::nan) line[rng.below(depth)] = std::numeric_limits<float>::quiet_NaN();
  if (trouble == Trouble::infinity) line[rng.below(depth)] = std::numeric_limits<float>::infinity();
  return all;
}

/// One factor: lines as they are drawn, as they are stored, and as the product should see them.
template <class T>
struct Side {
  Side(std::vector<float> values, Index count, Index depth, bool along_k, bool in_8_bits)
      : drawn(std::move(values)), stored(drawn.size()), stride(along_k ? depth : count) {
    const auto place = [&](Index i) { return along_k ? i : i % depth * count + i / depth; };
    for (Index i = 0; i < count * depth; ++i) stored[place(i)] = static_cast<T>(drawn[i]);
    if (in_8_bits) {
      int8.emplace(hx::Shape{count * depth}, [&](void* to, Index first, Index size) {
        std::copy_n(stored.data() + first, size, static_cast<T*>(to));
      });
    }
    for (Index i = 0; i < count * depth; ++i)
      seen.push_back(int8 ? int8->pointer()[place(i)] : hx::widen(stored[place(i)]));
  }

  hx::Factor<T> factor(bool transposed) const {
    if (int8) return {nullptr, stride, transposed, int8->pointer()};
    return {stored.data(), stride, transposed};
  }

  std::vector<float> drawn;
  std::vector<T> stored;
  Index stride;
  std::optional<hx::detail::Int8Matrix<B, T>> int8;
  std::vector<float> seen;
};

__attribute__((no_sanitize("address", "undefined"))) double dot(const float* a, const float* b,
                                                                Index depth) {
  double sum = 0;
  for (Index k = 0; k < depth; ++k) sum += double{a[k]} * b[k];
  return sum;
}

/// Each error is taken over the lengths of its row and its column. Together they must be no larger
/// than those of rounding the drawn values to bfloat16.
template <class T, class Run>
void check_random_product(Trouble trouble, bool in_8_bits, hx::Rng& rng, const Run& run) {
  const Index m = std::array{2, 5, 15, 30, 49}[rng.below(5)] + rng.below(3);
  const Index n = 96 + rng.below(40);
  const Index k = std::array{96, 128, 672}[rng.below(3)] + rng.below(2) * rng.below(9);
  const bool a_flipped = !in_8_bits && rng.below(3) == 0;
  const bool b_flipped = rng.below(2) == 0;
  const bool in_a = in_8_bits || rng.below(2) == 0;
  const Side<T> a(lines_with(in_a ? trouble : Trouble::none, m, k, rng), m, k, !a_flipped, false);
  const Side<T> b(lines_with(in_a ? Trouble::none : trouble, n, k, rng), n, k, b_flipped,
                  in_8_bits);
  std::vector<float> c(m * n);
  run(hx::Product<T, float>{m, n, k, a.factor(a_flipped), b.factor(b_flipped), c.data(), n});

  const auto in_bf16 = [](std::vector<float> values) {
    for (float& value : values) value = hx::bfloat16(value);
    return values;
  };
  const std::vector<float> a_rounded = in_bf16(a.drawn);
  const std::vector<float> b_rounded = in_bf16(b.drawn);
  double ours = 0;
  double of_bf16 = 0;
  Index wrong_kind = 0;
  for (Index i = 0; i < m; ++i) {
    const double a_square = dot(&a.seen[i * k], &a.seen[i * k], k);
    for (Index j = 0; j < n; ++j) {
      const auto product = [&](const auto& x, const auto& y) {
        return dot(&x[i * k], &y[j * k], k);
      };
      const double exact = product(a.seen, b.seen);
      const double squares = a_square * dot(&b.seen[j * k], &b.seen[j * k], k);
      const double found = c[i * n + j];
      if (std::isfinite(found) != std::isfinite(exact) || (squares == 0 && found != 0))
        ++wrong_kind;
      if (!std::isfinite(exact) || squares == 0) continue;
      ours += std::pow(found - exact, 2) / squares;
      of_bf16 += std::pow(product(a_rounded, b_rounded) - product(a.drawn, b.drawn), 2) / squares;
    }
  }
  BOOST_TEST_CONTEXT("m, n, k = " << m << ", " << n << ", " << k << ", transposed " << a_flipped
                                  << b_flipped << ", trouble " << static_cast<int>(trouble)
                                  << (in_a ? " in a" : " in b") << ", int8 " << in_8_bits) {
    BOOST_TEST(wrong_kind == 0);
    BOOST_TEST(std::sqrt(ours / of_bf16) < 1.01);  // a bf16 kernel also rounds its sums
  }
}

template <class Run>
void check_random_products(const Run& run) {
  hx::Rng rng(3);
  constexpr int troubles = static_cast<int>(Trouble::count);
  for (int round = 0; round < (support::slow_build ? 1 : 6) * troubles; ++round) {
    const auto trouble = static_cast<Trouble>(round % troubles);
    hx::set_cpu_threads(1 + static_cast<int>(rng.below(3)));
    check_random_product<float>(trouble, round % 3 == 0, rng, run);
    check_random_product<hx::bfloat16>(trouble, round % 3 == 0, rng, run);
  }
}

void check_isa(hx::CpuIsa isa) {
  const support::RestoreSettings restore;
  const hx::Bf16Products rounding;
  hx::limit_cpu_isa(isa);
  check_random_products([](const auto& product) { hx::multiply_matrices<B>(product); });
}

BOOST_AUTO_TEST_CASE(portable) { check_isa(hx::CpuIsa::portable); }
BOOST_AUTO_TEST_CASE(avx2, *needs(hx::CpuIsa::avx2)) { check_isa(hx::CpuIsa::avx2); }
BOOST_AUTO_TEST_CASE(avx_vnni, *needs(hx::CpuIsa::avx_vnni)) { check_isa(hx::CpuIsa::avx_vnni); }
BOOST_AUTO_TEST_CASE(avx512, *needs(hx::CpuIsa::avx512)) { check_isa(hx::CpuIsa::avx512); }
BOOST_AUTO_TEST_CASE(avx512_vnni, *needs(hx::CpuIsa::avx512_vnni)) {
  check_isa(hx::CpuIsa::avx512_vnni);
}
BOOST_AUTO_TEST_CASE(avx512_bf16, *needs(hx::CpuIsa::avx512_bf16)) {
  check_isa(hx::CpuIsa::avx512_bf16);
}
BOOST_AUTO_TEST_CASE(neon, *needs(hx::CpuIsa::neon)) { check_isa(hx::CpuIsa::neon); }
BOOST_AUTO_TEST_CASE(neon_bf16, *needs(hx::CpuIsa::neon_bf16)) { check_isa(hx::CpuIsa::neon_bf16); }

#ifdef HX_X86

BOOST_AUTO_TEST_CASE(avx512_layouts_in_plain_code, *needs(hx::CpuIsa::avx2)) {
  const support::RestoreSettings restore;
  check_random_products([]<class T>(const hx::Product<T, float>& product) {
    support::on_wide_tile<cpu::Word::fixed_pair>(product);
  });
}

/// Two equal lines have the largest sum that there is.
BOOST_AUTO_TEST_CASE(no_sum_overflows, *needs(hx::CpuIsa::avx2)) {
  const support::RestoreSettings restore;
  hx::limit_cpu_isa(hx::CpuIsa::avx2);
  const hx::Bf16Products rounding;
  for (const Index k : {Index{96}, cpu::most_fixed_depth, Index{5000}}) {
    const auto ones = hx::full<B, float>({96, k}, -1.9999);
    std::vector<float> c(96UL * 96);
    hx::multiply_matrices<B>(hx::Product<float>{96, 96, k, hx::matrix(ones.data(), k),
                                                hx::transposed(ones.data(), k), c.data(), 96});
    const double error =
        support::relative_error(c, std::vector(c.size(), 1.9999 * 1.9999 * static_cast<double>(k)));
    BOOST_TEST(error < 1e-3);
    BOOST_TEST(error > 1e-6);
  }
}

#endif

BOOST_AUTO_TEST_CASE_TEMPLATE(attention_lets_no_later_token_into_an_earlier_one, T,
                              support::Scalars) {
  hx::Rng rng(4);
  const hx::Bf16Products rounding;
  const auto x = hx::randn<B, T>({1, 60, 64}, rng);
  auto changed = x.clone();
  changed.reshape({60, 64}).slice(59, 60).assign(hx::full<B, T>({1, 64}, 1e4));
  const auto first_rows = [](const hx::Tensor<B, T>& in) {
    hx::Tape<B, 1> tape;
    return support::values(
        hx::attention(tape, in, in, in, {.heads = 1}).to_tensor().reshape({60, 64}).slice(0, 59));
  };
  BOOST_TEST((first_rows(x) == first_rows(changed)));
}

BOOST_AUTO_TEST_SUITE_END()
