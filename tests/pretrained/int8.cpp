#include "hyperexpert/decoder.hpp"
#include "io/files.hpp"
#include "support/backend.hpp"

BOOST_AUTO_TEST_SUITE(int8_weights)

using B = support::Backend;
using support::check_error;
using support::relative_error;
using support::values;

constexpr hx::LoadOptions in_8_bits{.weights = hx::Weights::int8};

struct Stored : files::Folder {
  files::Path path = support::data_file("fixtures/folder_0.1");
  hx::Tensor<B, std::int32_t> ids =
      hx::Safetensors(path / "expected.safetensors").read<B, std::int32_t>("ids");
};

/// Gives a model of plain weights the values that the rounded one multiplies by.
template <class T>
void copy_values(const hx::Decoder<B, T>& from, const hx::Decoder<B, T>& to) {
  std::map<std::string, std::vector<T>, std::less<>> all;
  hx::for_each_parameter(from, [&](auto name, auto& p) { all.emplace(name, p.to_vector()); });
  hx::for_each_parameter(to, [&](auto name, auto& p) { p.value().assign(all.find(name)->second); });
}

/// Whole sequences, one token at a time, and the gradient that reaches the first norm.
template <class T>
void check_against_widened(const files::Path& folder, const hx::Tensor<B, std::int32_t>& ids) {
  const auto rounded = hx::load_decoder<B, T>(folder, in_8_bits);
  const auto plain = hx::load_decoder<B, T>(folder);
  copy_values(rounded, plain);
  const auto results = [&](const hx::Decoder<B, T>& model) {
    hx::GrowingTape<B> tape;
    tape.backward(model(tape, ids, ids).loss);
    hx::DecoderCache<B, T> cache;
    return std::array{values(model(ids).logits), values(model.next_logits(std::vector{7}, cache)),
                      values(model.layers[0].input_layernorm.weight.grad())};
  };
  const auto expected = results(plain);
  for (std::size_t i = 0; const auto& found : results(rounded))
    BOOST_TEST(support::distance(found, expected[i++]) < (std::same_as<T, float> ? 3e-3 : 6e-2));
}

BOOST_FIXTURE_TEST_CASE(a_model_computes_with_its_rounded_values, Stored) {
  check_against_widened<float>(path, ids);
  check_against_widened<hx::bfloat16>(path, ids);
}

BOOST_FIXTURE_TEST_CASE(so_does_each_form_of_expert, Stored) {
  constexpr auto gated = hx::GeneratorForm::gated;
  auto model = hx::load_decoder<B, float>(path);
  const hx::Index d = model.options().n_embd;
  hx::Rng rng(1);
  for (const auto& [form, c, top_k] : {std::tuple{hx::GeneratorForm::reference, 9, 0},
                                       {gated, 9, 0},
                                       {gated, 9, 4},
                                       {gated, 64, 2}}) {
    const hx::GemmaHyperExpertOptions sizes{
        .d = d, .c = c, .r = 5, .b = 7, .normalize = true, .form = form, .top_k = top_k};
    hx::for_each_parameter(model.splice(0, hx::GemmaHyperExpert<B, float>(sizes, rng)),
                           [&](auto /*name*/, auto& p) {
                             p.value().assign(hx::randn<B, float>(p.shape(), rng, 0.2));
                           });
    hx::save_decoder(folder / "experts", model);
    check_against_widened<float>(folder / "experts", ids);
  }
}

BOOST_FIXTURE_TEST_CASE(each_value_is_within_half_a_step_and_routers_are_whole, Stored) {
  std::map<std::string, std::vector<float>, std::less<>> stored;
  hx::for_each_parameter(hx::load_decoder<B, float>(path),
                         [&](auto name, auto& p) { stored.emplace(name, p.to_vector()); });
  hx::for_each_parameter(hx::load_decoder<B, float>(path, in_8_bits), [&](std::string_view name,
                                                                          auto& p) {
    BOOST_TEST(p.is_int8() == (p.shape().rank() == 2 && !name.ends_with("router.weight")), name);
    BOOST_TEST(p.frozen() == p.is_int8());
    const std::vector<float>& exact = stored.find(name)->second;
    const std::vector<float> found = p.to_vector();
    for (std::size_t first = 0; first < exact.size(); first += 32) {
      float largest = 0;
      float error = 0;
      for (std::size_t i = first; i < std::min(first + 32, exact.size()); ++i) {
        largest = std::max(largest, std::abs(exact[i]));
        error = std::max(error, std::abs(found[i] - exact[i]));
      }
      BOOST_TEST(error <= (p.is_int8() ? 0.505F * largest / 127 : 0));
    }
  });
}

BOOST_FIXTURE_TEST_CASE(the_rest_trains_and_saving_writes_the_folders_own_values, Stored) {
  const auto model = hx::load_decoder<B, float>(path, in_8_bits);
  hx::set_frozen(model, false);
  hx::AdamW optimizer(model, {});
  hx::GrowingTape<B> tape;
  tape.backward(model(tape, ids, ids).loss);
  optimizer.step();
  hx::save_decoder(folder / "saved", model);
  const auto before = hx::load_decoder<B, float>(path);
  const auto after = hx::load_decoder<B, float>(folder / "saved");
  BOOST_TEST((values(after.head()) == values(before.head())));
  BOOST_TEST(
      (values(after.block(1).mlps[2].up.weight) == values(before.block(1).mlps[2].up.weight)));
  BOOST_TEST((values(after.norm.weight) == values(model.norm.weight)));
  BOOST_TEST((values(after.norm.weight) != values(before.norm.weight)));

  hx::save(folder / "weights", before);
  hx::load(folder / "weights", model);
  BOOST_TEST((values(model.norm.weight) == values(before.norm.weight)));
  before.head().value().slice(1, 2).assign(before.head().value().slice(2, 3));
  hx::save(folder / "weights", before);
  check_error([&] { hx::load(folder / "weights", model); }, {"embed_tokens", "held in 8 bits"});
  check_error([&] { model.head().value(); }, {"held in 8 bits", "to_vector"});
  check_error([&] { hx::sum(tape, model.head()); }, {"held in 8 bits"});
}

BOOST_AUTO_TEST_CASE(a_value_that_is_not_finite_stays_so_in_its_group_alone) {
  for (const float bad : {std::numeric_limits<float>::infinity(), std::nanf("")}) {
    std::vector<float> source(70, 0);
    source[40] = bad;
    const hx::detail::Int8Matrix<B, float> matrix(
        {70}, [&](void* to, hx::Index first, hx::Index count) {
          std::copy_n(source.data() + first, count, static_cast<float*>(to));
        });
    const std::vector<float> found = matrix.widened().to_vector();
    BOOST_TEST(!std::isfinite(found[40]));
    BOOST_TEST((found[31] == 0 && found[64] == 0));
  }
}

BOOST_AUTO_TEST_SUITE_END()
