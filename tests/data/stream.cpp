#include "data/caches.hpp"

BOOST_FIXTURE_TEST_SUITE(stream, caches::Folder)

using namespace caches;

/// The tokens of one epoch, in the order in which training meets them.
std::vector<Index> epoch(const hx::detail::TokenOrder& order, Index tokens, Index number) {
  std::vector<Index> met(static_cast<std::size_t>(tokens), -1);
  const Index first = number * tokens;
  for (Index w = order.window_of(first); w < order.window_of(first + tokens); ++w) {
    for (const auto [token, position] : order.visits(w)) {
      met.at(static_cast<std::size_t>(position - first)) = token;
    }
  }
  return met;
}

BOOST_AUTO_TEST_CASE(an_epoch_meets_every_token_once) {
  for (const auto& [tokens, limit] : {std::pair{1, 1},
                                      {9, 1},
                                      {9, 100},
                                      {1000, 64},
                                      {5003, 2049},
                                      {40'001, 17'000},
                                      {7, 1 << 20}}) {
    const hx::detail::TokenOrder order(tokens, limit, 3);
    BOOST_TEST(order.window_size() <= limit);
    std::vector<Index> met = epoch(order, tokens, 5);
    std::sort(met.begin(), met.end());
    BOOST_TEST((met == all_rows(tokens)));
  }
}

BOOST_AUTO_TEST_CASE(a_batch_draws_on_the_whole_cache_and_parts_neighbours) {
  constexpr Index tokens = 100'000;
  const std::vector<Index> met = epoch({tokens, 16'384, 1}, tokens, 0);
  BOOST_TEST((met != epoch({tokens, 16'384, 1}, tokens, 1)));
  BOOST_TEST((met != epoch({tokens, 16'384, 2}, tokens, 0)));
  std::vector<Index> batch(met.begin(), met.begin() + 512);
  std::sort(batch.begin(), batch.end());
  int neighbours = 0;
  for (std::size_t i = 1; i < batch.size(); ++i) {
    neighbours += batch[i] == batch[i - 1] + 1 ? 1 : 0;
    BOOST_TEST(batch[i] - batch[i - 1] < tokens / 40);
  }
  BOOST_TEST(neighbours < 512 / 16);
}

/// One of three ranks, which exchanges nothing.
struct LastOfThree final : hx::detail::Collectives {
  int rank() const override { return 2; }
  int size() const override { return 3; }
  void sum(hx::DType /*dtype*/, void* /*values*/, Index /*count*/) const override {}
  void broadcast(void* /*bytes*/, Index /*count*/) const override {}
  std::shared_ptr<const Collectives> split(int /*color*/) const override { return {}; }
  std::shared_ptr<const Collectives> node() const override { return {}; }
};

constexpr Index wide = 4096;  // 16 such tokens fill half of a buffer of 1 MiB

BOOST_AUTO_TEST_CASE(any_share_from_any_step_is_part_of_one_sequence_of_training_rows) {
  const hx::Cache source = cache(table(100, wide, [](Index row, Index) { return row; }),
                                 table(100, wide, [](Index row, Index) { return 3 * row; }), 17);
  const auto read = [&](const hx::Communicator& ranks, Index first_step) {
    hx::BatchStream<B, float> tokens(
        source, {.batch = 9, .seed = 7, .buffer_mib = 1, .first_step = first_step, .steps = 20},
        ranks);
    std::vector<Index> rows;
    for (Index step = first_step; step < 20; ++step) {
      const auto& batch = tokens.next();
      for (Index i = 0; i < batch.x.size(); i += wide) {
        rows.push_back(static_cast<Index>(batch.x.data()[i]));
        BOOST_TEST(batch.y.data()[i + 1] == 3 * batch.x.data()[i]);
      }
    }
    support::check_error([&] { tokens.next(); }, {"`steps`, 20"});
    return rows;
  };
  std::vector<Index> whole = read({}, 0);
  std::vector<Index> share;
  for (std::size_t at = std::size_t{9} * 13; at < whole.size(); ++at) {
    if (at % 9 >= 6) share.push_back(whole[at]);
  }
  BOOST_TEST(read(hx::Communicator(std::make_shared<LastOfThree>()), 13) == share);
  whole.resize(90);
  std::sort(whole.begin(), whole.end());
  BOOST_TEST(whole == hx::Split(100).training_rows(100));
}

BOOST_AUTO_TEST_CASE(chunks_stay_whole_and_hold_each_training_token_once_an_epoch) {
  // Two shards of 200 rows, and x is the row's number.
  for (const Index first : {0, 200}) {
    const Matrix x = table(200, 1, [&](Index row, Index) { return first + row; });
    hx::SafetensorsWriter writer;
    writer.add("x", x);
    writer.add("y", x);
    writer.add("offsets", hx::Tensor<B, Index>({3}, {0, 7, 100}));
    writer.write(folder / (std::to_string(first) + ".safetensors"));
  }
  const hx::Cache source(folder);
  const std::vector<Index> starts{0, 7, 100, 200, 207, 300};
  BOOST_TEST(source.sequence_starts() == starts);
  const std::vector<Index> training = hx::Split(400).training_rows(400);
  const Index steps = hx::detail::Chunking(source, 3).training_count();
  const auto read = [&](Index first_step) {
    hx::BatchStream<B, float> chunks(source,
                                     {.batch = 3, .seed = 7, .chunk = 3, .first_step = first_step});
    std::vector<Index> rows;
    for (Index step = first_step; step < steps; ++step) {
      const auto& batch = chunks.next();
      const auto first = static_cast<Index>(batch.x.data()[0]);
      const bool opens = std::count(starts.begin(), starts.end(), first) > 0 ||
                         std::count(training.begin(), training.end(), first - 1) == 0;
      BOOST_TEST(batch.summary.item() == static_cast<float>(opens ? first : first - 1));
      for (Index i = 0; i < 3; ++i) {
        const bool real = batch.weight.data()[i] > 0;
        BOOST_TEST(batch.x.data()[i] == static_cast<float>(real ? first + i : 0));
        if (real) rows.push_back(first + i);
      }
    }
    return rows;
  };
  std::vector<Index> whole = read(0);
  const std::vector<Index> resumed = read(50);
  BOOST_TEST(std::equal(resumed.rbegin(), resumed.rend(), whole.rbegin()));
  BOOST_TEST(whole != training);
  std::sort(whole.begin(), whole.end());
  BOOST_TEST(whole == training);
}

BOOST_AUTO_TEST_SUITE_END()
