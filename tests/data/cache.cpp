#include "data/caches.hpp"

BOOST_FIXTURE_TEST_SUITE(cache, caches::Folder)

using namespace caches;

BOOST_AUTO_TEST_CASE(shards_count_on_in_name_order_whatever_their_form) {
  const Matrix x = table(9, 2, [](Index row, Index i) { return 2 * row + i; });
  const Matrix y = table(9, 2, [](Index row, Index i) { return -2 * row - i; });
  hx::SafetensorsWriter upper;
  upper.add("X", hx::cast<hx::bfloat16>(x.slice(0, 6)).reshape({2, 3, 2}));
  upper.add("Y", hx::cast<double>(y.slice(0, 6)));
  upper.add("offsets", hx::Tensor<B, std::int64_t>({2}, {0, 3}));
  upper.write(folder / "a.safetensors");
  files::write_all(folder / "b.safetensors", {{"x", x.slice(6, 6)}, {"y", y.slice(6, 6)}});
  files::write_all(folder / "c.safetensors", {{"x", x.slice(6, 9)}, {"y", y.slice(6, 9)}});
  files::write_all(folder / "expert.safetensors", {{"enc.weight", x}});
  for (const char* name : {".DS_Store", "._a.safetensors", "d.safetensors.partial"}) put("?", name);
  create_directory(folder / "arrays");
  hx::save_npy(folder / "arrays/x.npy", x.reshape({3, 3, 2}));
  hx::save_npy(folder / "arrays/y.npy", y.reshape({3, 3, 2}));

  for (const hx::Cache& cache : {hx::Cache(folder), hx::Cache(folder / "arrays")}) {
    BOOST_TEST(cache.rows() == 9);
    hx::CacheReader reader(cache);
    BOOST_TEST(reader.read(all_rows(9)).x == x.to_vector());
    BOOST_TEST(reader.read(std::vector<Index>{8, 5, 6}).y ==
               (std::vector<float>{-16, -17, -10, -11, -12, -13}));
    support::check_error([&] { reader.read(std::vector<Index>{9}); }, {"no row 9"});
  }
}

BOOST_AUTO_TEST_CASE(tensors_in_memory_are_shared_and_checked) {
  Matrix x({2, 3, 2});
  const hx::Cache source(x, table(6, 2, [](Index row, Index i) { return 2 * row + i; }));
  x.mutable_span()[9] = 7;
  hx::CacheReader reader(source);
  const hx::Tokens& tokens = reader.read(std::vector<Index>{4, 1});
  BOOST_TEST(tokens.x == (std::vector<float>{0, 7, 0, 0}));
  BOOST_TEST(tokens.y == (std::vector<float>{8, 9, 2, 3}));
  x.mutable_span()[9] = NAN;
  support::check_error([&] { reader.read(all_rows(6)); }, {"in memory", "row 4, column 1"});
  support::check_error([&] { hx::Cache(x, Matrix({5, 2})); }, {"[2, 3, 2] and y [5, 2]"});
}

BOOST_AUTO_TEST_CASE(a_bad_cache_names_its_file_and_cause) {
  const auto open = [&] { hx::Cache{folder}; };
  const auto refuses = [&](const files::Tensors& shard, std::string_view cause) {
    files::write_all(folder / "z.safetensors", shard);
    support::check_error(open, {"z.safetensors", cause});
  };
  support::check_error([&] { hx::Cache{folder / "absent"}; }, {"absent", "No such file"});
  put("", "x.pt");
  support::check_error(open, {"holds no cache", "convert x.pt"});
  refuses({{"input", Matrix({2, 3})}}, "neither tensor");

  Matrix y({10, 3});
  y.mutable_span()[7 * 3 + 1] = HUGE_VALF;
  const hx::Cache infinite = cache(Matrix({10, 3}), y, 4);
  support::check_error([&] { hx::detail::scan_if_small(infinite); },
                       {"1000004.safetensors", "y is not finite at row 3, column 1", "inf"});
  refuses({{"x", Matrix({2, 3})}}, "no tensor y");
  refuses({{"x", Matrix({2, 3})}, {"y", Matrix({3, 3})}}, "[2, 3] and y [3, 3]");
  refuses({{"x", Matrix({2, 4})}, {"y", Matrix({2, 4})}}, "width 4");
  refuses({{"x", Matrix({2, 3})}, {"X", Matrix({2, 3})}, {"y", Matrix({2, 3})}}, "both x and X");

  files::write_all(folder / "1000000.safetensors", {{"x", y}, {"y", y}});
  support::check_error([&] { hx::CacheReader(infinite).read(all_rows(1)); },
                       {"1000000", "changed"});
}

BOOST_AUTO_TEST_CASE(a_shard_with_other_names_is_not_skipped) {
  const Matrix rows({10, 3});
  cache(rows, rows);
  files::write_all(folder / "more.safetensors", {{"input", rows}, {"output", rows}});
  support::check_error([&] { hx::Cache{folder}; }, {"more.safetensors", "'input'"});
  remove(folder / "more.safetensors");
  files::write_all(folder / "1000010.safetensors", {{"hidden", rows}});
  support::check_error([&] { hx::Cache{folder}; }, {"1000010.safetensors", "'hidden'"});
}

BOOST_AUTO_TEST_CASE(a_shard_swapped_for_one_of_its_shape_is_noticed) {
  const hx::Cache source = cache(Matrix({10, 3}), Matrix({10, 3}));
  const Matrix ones = hx::full<B, float>({10, 3}, 1);
  files::write_all(folder / "1000000.safetensors", {{"x", ones}, {"y", ones}});
  support::check_error([&] { hx::CacheReader(source).read(all_rows(1)); }, {"1000000", "changed"});
}

BOOST_AUTO_TEST_CASE(an_output_folder_needs_room) {
  const auto need = [](const auto& out, double bytes) {
    hx::detail::require_disk(out, "the experts", bytes, "checkpoint");
  };
  need(folder / "new/out", 1);
  support::check_error([&] { need(folder / "new/out", 1e18); },
                       {"new/out", "1,000,000,000,000,000,000 bytes"});
  support::check_error([&] { need(put("") / "out", 1); }, {"not a folder"});
}

BOOST_AUTO_TEST_CASE(the_held_out_rows_are_the_ends_of_equal_parts) {
  using Range = std::array<Index, 2>;
  BOOST_TEST((hx::Split(25).held_out_ranges() == std::vector<Range>{{11, 12}, {24, 25}}));
  BOOST_TEST((hx::Split(1000).held_out_ranges()[2] == Range{90, 93}));
  BOOST_TEST((hx::Split(Index{1} << 40).held_out_ranges()[0] ==
              Range{(Index{1} << 35) - 256, Index{1} << 35}));
  for (const Index count : {10, 19, 333, 100'003}) {
    const hx::Split split(count);
    std::vector<Index> rows = split.training_rows(count);
    for (const Index row : split.held_out_rows()) rows.push_back(row);
    std::sort(rows.begin(), rows.end());
    BOOST_TEST((rows == all_rows(count)));
  }
}

BOOST_AUTO_TEST_SUITE_END()
