#include "hyperexpert/micro_deepseek.hpp"
#include "support/cpu_kernels.hpp"
#include "support/products.hpp"

BOOST_AUTO_TEST_SUITE(cpu_kernels)

using B = hx::EigenCpu;
namespace cpu = hx::detail::cpu;
using support::needs;
using support::RestoreSettings;
using support::slow_build;

/// How many random layouts of a product are tried. The few large ones take most of the time.
int layouts(hx::Index multiplications) { return slow_build && multiplications > 250'000 ? 2 : 6; }

/// Sizes on both sides of every tile, block and thread boundary, random ones, and triangles.
template <class T, class Out, class Run>
void check_ragged_products(std::string_view kernel, const Run& run) {
  hx::Rng rng(5);
  std::vector<std::array<hx::Index, 3>> sizes{
      {6, 64, 512},    {12, 128, 513}, {7, 300, 1101}, {1040, 33, 9}, {13, 1570, 17},
      {18, 1600, 530}, {1, 16500, 3},  {4, 70, 700},   {1, 1, 1},     {96, 160, 130},
      {530, 5, 260},   {8, 32, 2100},  {47, 35, 2700}, {5, 4100, 130}};
  for (int i = 0; i < 20; ++i)
    sizes.push_back({1 + rng.below(30), 1 + rng.below(150), 1 + rng.below(70)});
  for (const auto& [m, n, k] : sizes) {
    for (int layout = 0; layout < layouts(m * n * k); ++layout) {
      const support::ProductCase<B, T, Out> each(m, n, k, rng);
      run(each.product);
      each.check(kernel);
    }
  }
  for (const auto& [side, k] : {std::pair{5, 9}, {141, 530}, {160, 20}, {1100, 3}}) {
    for (int layout = 0; layout < layouts(hx::Index{side} * side * k); ++layout) {
      support::ProductCase<B, T, Out> triangle(side, side, k, rng);
      triangle.product.reach = 0;
      run(triangle.product);
      triangle.check(kernel);
    }
  }
}

/// A training step's outputs and gradients, over every kernel that a model uses.
template <class T>
std::vector<double> model_step() {
  hx::Rng rng(8);
  hx::MicroDeepSeek<B, T> model(
      {.vocab_size = 37, .block_size = 70, .n_head = 2, .n_embd = 38, .num_experts = 2}, rng);
  model.splice(1, hx::GemmaHyperExpert<B, T>({.d = 38, .c = 35, .r = 3, .b = 41}, rng));
  std::vector<std::int32_t> tokens(3 * 70UL);
  for (auto& token : tokens) token = static_cast<std::int32_t>(rng.below(37));
  const hx::Tensor<B, std::int32_t> ids({3, 70}, tokens);
  hx::AdamW optimizer(model, {.eps = 1e-3});
  hx::Tape<B, model.tape_nodes(2)> tape;
  std::vector<double> results;
  for (int step = 0; step < 2; ++step) {
    tape.clear();
    optimizer.zero_grad();
    const auto out = model(tape, ids, ids);
    tape.backward(out.loss);
    optimizer.step();
    results = support::values(out.logits);
  }
  hx::for_each_parameter(model, [&](std::string_view, auto& parameter) {
    for (const double value : support::values(parameter.grad())) results.push_back(value);
  });
  return results;
}

template <class T>
void check_isa_in(hx::CpuIsa isa) {
  const RestoreSettings restore;
  hx::limit_cpu_isa(hx::CpuIsa::portable);
  const auto portable = model_step<T>();
  hx::limit_cpu_isa(isa);
  BOOST_TEST(support::distance(model_step<T>(), portable) < support::tolerance<T>(2.5e-2));
  for (const int threads : {1, 4}) {
    hx::set_cpu_threads(threads);
    check_ragged_products<T, T>(to_string(isa), hx::multiply_matrices<B, T, T>);
  }
  check_ragged_products<T, hx::Wide<T>>(to_string(isa), [](const auto& product) {
    cpu::serial_product(product, cpu::allowed_rounding<T>());
  });
}

void check_isa(hx::CpuIsa isa) {
  check_isa_in<float>(isa);
  check_isa_in<hx::bfloat16>(isa);
}

BOOST_AUTO_TEST_CASE(equal_decoding_products_on_threads_that_share_them_evenly_or_not) {
  const RestoreSettings restore;
  hx::Rng rng(6);
  for (const int threads : {2, 3, 4}) {
    hx::set_cpu_threads(threads);
    std::vector<support::ProductCase<B, float, float>> cases;
    std::vector<hx::Product<float, float>> list(4);
    for (auto& product : list) product = cases.emplace_back(1, 130, 140, rng).product;
    hx::run<B>(hx::Products<float, float>{list});
    for (const auto& each : cases) each.check("the list");
  }
}

/// The result is that of exact products of the rounded factors, in every layout.
void check_bf16_products() {
  hx::Rng rng(7);
  const hx::Index m = 13;
  const hx::Index n = 107;
  const hx::Index k = 133;
  const auto a = hx::randn<B, float>({m * k}, rng);
  const auto b = hx::randn<B, float>({k * n}, rng);
  const auto rounded = [](const auto& t) { return hx::cast<float>(hx::cast<hx::bfloat16>(t)); };
  for (const int layout : {0, 1, 2, 3}) {
    const auto product = [&](const auto& left, const auto& right) {
      hx::Tensor<B, float> c({m, n});
      const hx::Factor<float> first{left.data(), layout / 2 == 1 ? m : k, layout / 2 == 1};
      const hx::Factor<float> second{right.data(), layout % 2 == 1 ? k : n, layout % 2 == 1};
      hx::multiply_matrices<B>(hx::Product<float>{m, n, k, first, second, c.mutable_data(), n});
      return support::values(c);
    };
    const auto exact = product(a, b);
    const auto expected = product(rounded(a), rounded(b));
    const hx::Bf16Products faster;
    BOOST_TEST(support::distance(product(a, b), expected) < 1e-4);
    BOOST_TEST(support::distance(expected, exact) > 1e-3);
    auto with_nan = a.clone();
    with_nan.mutable_span()[0] = hx::detail::bit_cast<float>(~std::uint32_t{0});
    BOOST_TEST(std::isnan(product(with_nan, b)[0]));
    const hx::Bf16Products exact_again(false);
    BOOST_TEST((product(a, b) == exact));
  }
  BOOST_TEST(!hx::Bf16Products::active());
}

BOOST_AUTO_TEST_CASE(portable) {
  check_isa(hx::CpuIsa::portable);
  check_ragged_products<double, double>("double", hx::multiply_matrices<B, double, double>);
}
BOOST_AUTO_TEST_CASE(avx2, *needs(hx::CpuIsa::avx2)) { check_isa(hx::CpuIsa::avx2); }
BOOST_AUTO_TEST_CASE(avx512, *needs(hx::CpuIsa::avx512)) { check_isa(hx::CpuIsa::avx512); }
BOOST_AUTO_TEST_CASE(avx_vnni, *needs(hx::CpuIsa::avx_vnni)) {
  check_isa_in<hx::bfloat16>(hx::CpuIsa::avx_vnni);
}
BOOST_AUTO_TEST_CASE(avx512_vnni, *needs(hx::CpuIsa::avx512_vnni)) {
  check_isa_in<hx::bfloat16>(hx::CpuIsa::avx512_vnni);
}
BOOST_AUTO_TEST_CASE(avx512_bf16, *needs(hx::CpuIsa::avx512_bf16)) {
  check_isa(hx::CpuIsa::avx512_bf16);
  check_bf16_products();
}
BOOST_AUTO_TEST_CASE(neon, *needs(hx::CpuIsa::neon)) { check_isa(hx::CpuIsa::neon); }
BOOST_AUTO_TEST_CASE(neon_bf16, *needs(hx::CpuIsa::neon_bf16)) {
  check_isa_in<hx::bfloat16>(hx::CpuIsa::neon_bf16);
  check_bf16_products();
}

BOOST_AUTO_TEST_CASE(another_architectures_instruction_set_is_no_limit) {
  const RestoreSettings restore;
  const hx::CpuIsa best = cpu::supported_isa();
  hx::limit_cpu_isa(best >= hx::CpuIsa::neon ? hx::CpuIsa::avx2 : hx::CpuIsa::neon);
  BOOST_TEST(to_string(hx::cpu_isa()) == to_string(best));
}

#ifdef HX_X86

BOOST_AUTO_TEST_CASE(avx512_layouts_in_plain_code, *needs(hx::CpuIsa::avx2)) {
  using Half = hx::bfloat16;
  using cpu::Word;
  check_ragged_products<float, float>("wide", support::on_wide_tile<Word::single, float, float>);
  check_ragged_products<Half, Half>("pairs", support::on_wide_tile<Word::bf16_pair, Half, Half>);
  check_ragged_products<Half, float>("pairs", support::on_wide_tile<Word::bf16_pair, Half, float>);
  if (slow_build) return;  // rounded_products.cpp has smaller ones in fixed point
  check_ragged_products<Half, float>("fixed", support::on_wide_tile<Word::fixed_pair, Half, float>);
}

#endif

BOOST_AUTO_TEST_CASE(a_step_repeats_bit_for_bit) {
  BOOST_TEST((model_step<float>() == model_step<float>()));
}

BOOST_AUTO_TEST_CASE(eigen_and_span_views_share_memory) {
  hx::RowMajorMatrix<float> source{{1, 2, 3}, {4, 5, 6}};
  auto view = hx::view_eigen(source);
  const auto copy = hx::from_eigen(source.transpose());
  hx::as_mutable_eigen(view)(1, 0) = 9;
  view.mutable_span()[0] = 8;
  BOOST_TEST(source(1, 0) + source(0, 0) == 17);
  BOOST_TEST(support::values(copy.span()) == (std::vector<double>{1, 4, 2, 5, 3, 6}));
  BOOST_TEST(static_cast<float>(hx::as_eigen(hx::cast<hx::bfloat16>(copy))(2, 1)) == 6);
}

BOOST_AUTO_TEST_SUITE_END()
