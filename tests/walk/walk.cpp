#include <numeric>

#include "support/backend.hpp"
#include "walk/teachers.hpp"

BOOST_AUTO_TEST_SUITE(walking)

using B = support::Backend;
using Block = hx::HyperBlock<B, float>;
using support::check_error;
using support::relative_error;
using teachers::Tiny;

hx::Tokens all_rows(const hx::Cache& cache) {
  std::vector<hx::Index> rows(static_cast<std::size_t>(cache.rows()));
  std::iota(rows.begin(), rows.end(), 0);
  return hx::CacheReader(cache).read(rows);
}

Block halved(const Block& block) {
  hx::BlockForm form = block.form;
  form.multiplier /= 2;
  return {form, block.tensors()};
}

BOOST_FIXTURE_TEST_CASE(it_pairs_the_students_x_with_the_teachers_y_and_measures_the_kl, Tiny) {
  const hx::WalkText text = hx::WalkText::split(ids);
  const auto training = hx::copy_to<B>(text.training);
  const auto held_out = hx::copy_to<B>(text.held_out);
  for (const auto& [path, memory] : {std::pair(routed, 0.0), std::pair(dense, 1e9)}) {
    auto model = hx::load_decoder<B, float>(path);
    const hx::Index last = model.depth() - 1;
    const auto y = model.capture(training, last).y;
    const auto hidden = model.hidden(held_out);

    hx::Walk<B, float> walk(path, hx::copy_to<B>(ids), {memory, folder / "work"});
    const hx::Cache first = walk.advance_to(0);
    walk.splice(halved(model.block(0)));
    model.splice(0, halved(model.block(0)));
    const hx::Tokens found = all_rows(walk.advance_to(last));
    BOOST_TEST(relative_error(found.y, y) < 1e-5);
    BOOST_TEST(relative_error(found.x, model.capture(training, last).x) < 1e-5);
    check_error([&] { all_rows(first); }, {"layer 0", "moved on"});
    check_error([&] { walk.advance_to(last); }, {"cannot go on"});

    const hx::HeldOutKl kl = walk.finish();
    BOOST_TEST(std::abs(kl.students / model.kl_divergence(held_out, hidden).item() - 1) < 1e-3);
    model.splice(0, Block({.d = 16}, {}));
    BOOST_TEST(std::abs(kl.without / model.kl_divergence(held_out, hidden).item() - 1) < 1e-3);
  }
}

BOOST_FIXTURE_TEST_CASE(long_sequences_get_more_first_tokens_unless_those_are_all_the_same, Tiny) {
  hx::WalkText text{ids.reshape({2, 160})};
  text.training.mutable_span()[0] = text.training.mutable_span()[160] = 2;
  text.add_openings();
  BOOST_TEST(text.openings.size() == 0);
  text.training.mutable_span()[0] = 3;
  text.add_openings();
  BOOST_TEST(text.openings.shape() == (hx::Shape{5, 1}));
  BOOST_TEST(text.openings.span()[1] == ids.span()[96]);

  const auto y = hx::load_decoder<B, float>(dense).capture(hx::copy_to<B>(text.openings), 0).y;
  hx::Walk<B, float> walk(hx::LayerSource<B, float>(dense), text);
  const std::vector<float> found = all_rows(walk.advance_to(0)).y;
  BOOST_TEST(relative_error(std::vector(found.begin() + ids.size() * 16, found.end()), y) < 1e-5);
}

BOOST_FIXTURE_TEST_CASE(a_folder_is_checked_before_any_weight_is_read, Tiny) {
  const hx::Safetensors whole(dense / "model.safetensors");
  hx::SafetensorsWriter lacking;
  for (const std::string& name : whole.names()) {
    if (name != "model.layers.2.mlp.up_proj.weight")
      lacking.add(name, whole.read<hx::EigenCpu, float>(name));
  }
  lacking.write(dense / "model.safetensors");
  check_error([&] { hx::LayerSource<B, float>{dense}; }, {"layers.2.mlp.up_proj", "missing"});
  check_error([&] { hx::WalkText::split(ids.reshape({320, 1})); }, {"[320, 1]", "two tokens"});
}

BOOST_AUTO_TEST_SUITE_END()
