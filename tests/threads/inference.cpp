// Built with ThreadSanitizer.

#include <future>

#include "hyperexpert/micro_deepseek.hpp"
#include "support/check.hpp"

BOOST_AUTO_TEST_SUITE(threads)

using B = hx::EigenCpu;

BOOST_AUTO_TEST_CASE(several_threads_infer_with_one_model) {
  hx::set_cpu_threads(1);
  hx::Rng rng(1);
  hx::MicroDeepSeek<B, float> model({.vocab_size = 20, .block_size = 8, .n_layer = 3, .n_embd = 16},
                                    rng);
  model.splice(1, {{.d = 16, .c = 8, .r = 2, .b = 8}, rng});
  model.splice(2, {{.d = 16, .c = 8, .r = 2, .b = 8, .chunk = 3}, rng});
  for (const auto& block : model.blocks) {
    if (!block.expert) continue;
    auto weights = block.expert->g_v.weight.value();
    weights.assign(hx::randn<B, float>(weights.shape(), rng));
  }
  const hx::Tensor<B, std::int32_t> ids({2, 4}, {1, 2, 3, 4, 5, 6, 7, 8});

  const auto infer = [&] {
    hx::set_cpu_threads(1);  // the sanitizer cannot see OpenMP's own synchronisation
    hx::Rng own(2);
    return std::pair{model(ids).logits.to_vector(),
                     model.generate({1, 2}, {.max_new_tokens = 12}, own)};
  };
  std::vector<std::future<decltype(infer())>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, infer);
  const auto expected = infer();
  for (auto& result : results) BOOST_TEST((result.get() == expected));
}

BOOST_AUTO_TEST_SUITE_END()
