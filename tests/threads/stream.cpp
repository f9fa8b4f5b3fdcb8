// Built with ThreadSanitizer.

#include "hyperexpert/data/stream.hpp"

#include "support/check.hpp"

BOOST_AUTO_TEST_SUITE(reader_thread)

using B = hx::EigenCpu;

BOOST_AUTO_TEST_CASE(windows_change_hands_and_a_stream_ends_in_mid_read) {
  hx::set_cpu_threads(1);        // the sanitizer cannot see OpenMP's own synchronisation
  constexpr hx::Index d = 4096;  // 16 such tokens fill a window
  hx::Tensor<B, float> x({40, d});
  for (hx::Index row = 0; row < 40; ++row) x.mutable_data()[row * d] = static_cast<float>(row);
  const hx::Cache cache(x, x);
  hx::BatchStream<B, float> stream(cache, {.batch = 6, .buffer_mib = 1, .scaling = hx::Scaling(d)});
  hx::CacheReader reader(cache);
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::vector<hx::Index> rows;
    for (int step = 0; step < 6; ++step) {
      const auto& batch = stream.next();
      for (hx::Index i = 0; i < 6; ++i)
        rows.push_back(static_cast<hx::Index>(batch.x.data()[i * d]));
      BOOST_TEST(reader.read(std::span(rows).last(6)).y == batch.y.to_vector());
    }
    std::sort(rows.begin(), rows.end());
    BOOST_TEST(rows == hx::Split(40).training_rows(40));
  }
}

BOOST_AUTO_TEST_SUITE_END()
