#include "hyperexpert/shrink.hpp"
#include "io/files.hpp"

BOOST_AUTO_TEST_SUITE(shrinking_a_model)

using B = hx::EigenCpu;
using Ids = hx::Tensor<B, std::int32_t>;
using Value = hx::Variable<B, float>;
using support::check_error;

struct Tiny : files::Folder {
  hx::Decoder<B, float> model =
      hx::load_decoder<B, float>(support::data_file("fixtures/folder_0.1"));
  Ids ids = hx::own_text(model, {.tokens = 1024, .length = 16, .batch = 40}, rng);
};

/// A block, with an error added to its Y.
struct Disturbed : hx::Layer<Disturbed, B, float> {
  hx::HyperBlock<B, float> block;
  hx::Tensor<B, float> errors;

  Disturbed(const hx::HyperBlock<B, float>& of, hx::Tensor<B, float> added)
      : block(of.form, of.tensors()), errors(std::move(added)) {}
  Value forward(hx::Recorder<B>& tape, const Value& x) const {
    return x.shape() == errors.shape() ? hx::add(tape, block(tape, x), errors) : x;
  }
  void visit(auto&& member) const { member("block", block); }
};

BOOST_FIXTURE_TEST_CASE(the_sensitivity_predicts_what_a_small_error_costs, Tiny) {
  const auto teacher = model.hidden(ids);
  const auto sensitivity = hx::sensitivities(model, ids, rng);
  BOOST_TEST(!model.head().has_grad());
  // In the last layer, so that no token's routing changes.
  const double deviation = 0.03;
  model.splice(1, Disturbed(model.block(1), hx::randn<B, float>(teacher.shape(), rng, deviation)));
  const double predicted = deviation * deviation * hx::as_eigen(sensitivity[1]).trace() / 2;
  BOOST_TEST(std::abs(model.kl_divergence(ids, teacher).item() / predicted - 1) < 0.1);
}

BOOST_FIXTURE_TEST_CASE(a_walk_pairs_the_changed_models_x_with_the_teachers_y, Tiny) {
  const auto y = model.capture(ids, 1).y;
  hx::BlockWalk walk(model, ids);
  walk.advance_to(0);
  model.splice(0, hx::HyperBlock<B, float>({.d = 16}, {}));
  walk.note_replacement();
  const hx::Cache cache = walk.advance_to(1);
  hx::CacheReader reader(cache);
  const hx::Tokens& last = reader.read(std::vector<hx::Index>{1023});
  BOOST_TEST(support::relative_error(last.y, y.reshape({1024, 16}).slice(1023, 1024)) < 1e-5);
  BOOST_TEST(support::relative_error(
                 last.x, model.capture(ids, 1).x.reshape({1024, 16}).slice(1023, 1024)) < 1e-5);
  check_error([&] { walk.advance_to(1); }, {"at layer 1"});
}

BOOST_FIXTURE_TEST_CASE(a_student_with_no_neuron_left_stays_as_it_is, Tiny) {
  const hx::Cache cache = hx::BlockWalk(model, ids).advance_to(1);
  const hx::PredictedKl<B, float> loss(cache, hx::sensitivities(model, ids, rng, 1)[1]);
  const auto student = hx::Neurons(model.block(1), cache, loss).narrowed({0, 0, 0, 0, 0});
  const hx::Refined kl = hx::refine(student, cache, loss);
  BOOST_TEST(kl.before > 0);
  BOOST_TEST(kl.after == kl.before);
}

BOOST_AUTO_TEST_CASE(even_widths_suit_quantizers) {
  const auto width = [](hx::Index full, double keep) {
    return hx::even_widths({{0, {full}}}, keep)[0][0];
  };
  BOOST_TEST(width(1536, 0.5) == 768);
  BOOST_TEST(width(1536, 0.48) == 736);
  BOOST_TEST(width(8192, 0.505) == 4096);
  BOOST_TEST(width(24, 0.5) == 12);
  check_error([&] { width(1536, 0.01); }, {"`keep` is 0.01", "32 neurons"});
}

BOOST_FIXTURE_TEST_CASE(ids_come_in_windows_from_either_kind_of_file, files::Folder) {
  const hx::Tensor<B, std::int64_t> text({1, 5}, {1, 2, 3, 4, 5});
  hx::save_npy(folder / "ids", text.reshape({5}));
  BOOST_TEST(hx::read_ids<B>(folder / "ids").shape() == (hx::Shape{1, 5}));
  hx::SafetensorsWriter tokenized;
  tokenized.add("input_ids", text);
  tokenized.write(folder / "ids");
  BOOST_TEST(hx::read_ids<B>(folder / "ids", 2).to_vector() ==
             (std::vector<std::int32_t>{1, 2, 3, 4}));
  tokenized.add("attention_mask", hx::Tensor<B, std::int64_t>({1, 5}, {1, 1, 1, 1, 0}));
  tokenized.write(folder / "ids");
  check_error([&] { hx::read_ids<B>(folder / "ids"); }, {"padding"});
}

BOOST_FIXTURE_TEST_CASE(layouts_respell_a_text_with_the_tokens_that_exist, files::Folder) {
  BOOST_TEST(hx::read_vocabulary(folder).empty());
  std::ofstream(folder / "tokenizer.json") << R"({"model": {"vocab":
      {"Ġ": 0, "Ċ": 1, "The": 2, "the": 3, "Ġthe": 4, "-": 5, "Ġ-": 6, "'s": 7, "Ġ'": 8, "s": 9}}})";
  const hx::detail::Layouts layouts(hx::read_vocabulary(folder));
  using Text = std::vector<std::int32_t>;
  BOOST_TEST(layouts.lower_case({2, 5, 99}) == (Text{3, 5, 99}));
  BOOST_TEST(layouts.spaced({2, 5, 3, 7}) == (Text{2, 6, 4, 8, 9}));
  BOOST_TEST(layouts.wrapped({2, 4, 4, 4}, 8) == (Text{2, 4, 1, 3, 4}));
}

BOOST_AUTO_TEST_SUITE_END()
