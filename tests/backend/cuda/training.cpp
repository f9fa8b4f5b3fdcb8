// Whole models on the GPU: the same as on the CPU, and what a step asks of the device.

#include "support/backend.hpp"

#include <unistd.h>

#include <array>
#include <fstream>
#include <iterator>

#include "hyperexpert/distill.hpp"
#include "hyperexpert/io.hpp"
#include "hyperexpert/micro_deepseek.hpp"

BOOST_AUTO_TEST_SUITE(gpu_training)

using Gpu = hx::CublasGpu;

/// With dropout on, so the losses agree only if the masks do.
template <class B>
std::vector<double> train(hx::MicroDeepSeek<B, float>& model) {
  hx::Tape<B, hx::MicroDeepSeek<B, float>::tape_nodes(1)> tape;
  hx::AdamW optimizer(model, {.lr = 1e-2});
  const hx::Tensor<B, std::int32_t> ids({2, 5}, {1, 4, 1, 5, 9, 2, 6, 5, 3, 5});
  const hx::Tensor<B, std::int32_t> targets({2, 5}, {4, 1, 5, 9, 2, 6, 5, 3, 5, 8});
  std::vector<double> losses;
  for (int step = 0; step < 3; ++step) {
    tape.clear();
    optimizer.zero_grad();
    const auto loss = model(tape, ids, targets).loss;
    tape.backward(loss);
    optimizer.step();
    losses.push_back(loss.item());
  }
  return losses;
}

BOOST_AUTO_TEST_CASE(a_model_trains_as_on_the_cpu_and_their_files_are_alike) {
  const hx::MicroDeepSeekOptions options{
      .vocab_size = 11, .block_size = 5, .n_layer = 1, .n_head = 2, .n_embd = 8, .dropout = 0.3};
  hx::Rng rng(5);
  hx::Rng same_rng(5);
  hx::MicroDeepSeek<Gpu, float> on_gpu(options, rng);
  hx::MicroDeepSeek<hx::EigenCpu, float> on_cpu(options, same_rng);
  BOOST_TEST(support::relative_error(train(on_gpu), train(on_cpu)) < 5e-6);

  const auto path = std::filesystem::temp_directory_path() /
                    ("hyperexpert-gpu-" + std::to_string(getpid()) + ".safetensors");
  const auto bytes_of = [&](const auto& model) {
    hx::save(path, model);
    std::ifstream file(path, std::ios::binary);
    return std::string(std::istreambuf_iterator<char>(file), {});
  };
  const std::string from_gpu = bytes_of(on_gpu);
  hx::load(path, on_cpu);
  BOOST_CHECK(bytes_of(on_cpu) == from_gpu);
  std::filesystem::remove(path);
}

// 4,096 channels: a window has 16 tokens, so the ring of windows comes round.
BOOST_AUTO_TEST_CASE(batches_are_the_cpus_wherever_the_cache_is) {
  using Cpu = hx::EigenCpu;
  hx::Rng rng(8);
  const auto x = hx::randn<Cpu, float>({50, 4096}, rng);
  const auto y = hx::randn<Cpu, float>(x.shape(), rng);
  const auto streamed = [&]<class B>(B /*tag*/, const hx::Cache& cache) {
    hx::BatchStream<B, float> stream(
        cache, {.batch = 35, .buffer_mib = 1, .steps = 5, .scaling = hx::Scaling(cache)});
    std::vector<double> all;
    for (int step = 0; step < 5; ++step) {
      const auto& batch = stream.next();
      for (const auto& part : std::array{batch.x, batch.y, batch.weight}) {
        for (const float value : part.to_vector()) all.push_back(value);
      }
    }
    return all;
  };
  const std::vector<double> expected = streamed(Cpu{}, {x, y});
  BOOST_TEST(support::relative_error(streamed(Gpu{}, {x, y}), expected) < 1e-6);
  const hx::Cache resident(hx::copy_to<Gpu>(x), hx::copy_to<Gpu>(y));
  BOOST_TEST(support::relative_error(streamed(Gpu{}, resident), expected) < 1e-6);
}

BOOST_AUTO_TEST_CASE(a_cache_on_the_gpu_names_what_is_wrong) {
  const hx::Tensor<Gpu, float> good({3, 2});
  const hx::Tensor<Gpu, float> bad({3, 2}, {0, 0, 0, 0, 0, INFINITY});
  support::check_error([&] { return hx::Cache(good, bad); },
                       {"y is not finite at row 2, column 1"});
  support::check_error([&] { return hx::Cache(good, good.slice(0, 2)); }, {"[3, 2]", "[2, 2]"});
  const hx::Cache cache(good, good);
  const std::vector<hx::Index> rows{1, 3};
  support::check_error([&] { hx::CacheReader(cache).read(rows); }, {"no row 3"});
  support::check_error([&] { hx::CacheReader(cache).read_on<Gpu>(rows); }, {"no row 3"});
}

#ifdef HX_EMULATED_CUDA

template <class Call>
long counted(const std::atomic<long>& counter, const Call& call) {
  const long before = counter;
  call();
  return counter - before;
}

BOOST_AUTO_TEST_CASE(an_experts_step_neither_allocates_nor_waits) {
  using T = hx::bfloat16;
  using Expert = hx::GemmaHyperExpert<Gpu, T>;
  hx::Rng rng(6);
  Expert expert({.d = 6, .c = 5, .r = 2, .b = 3}, rng);
  hx::AdamW optimizer(expert);
  hx::Tape<Gpu, Expert::tape_nodes + 1> tape;
  auto x = hx::randn<Gpu, T>({4, 6}, rng);
  const auto y = hx::randn<Gpu, T>(x.shape(), rng);
  const std::vector<T> batch = x.to_vector();
  long optimizer_launches = 0;
  const auto step = [&] {
    tape.clear();
    optimizer.zero_grad();
    x.assign(batch);
    tape.backward(hx::rel_mse(tape, expert(tape, x), y));
    hx::clip_grad_norm(expert, 1.0);
    optimizer_launches = counted(emulator::counts.launches, [&] { optimizer.step(); });
  };
  step();
  for (int repeat = 0; repeat < 3; ++repeat) {
    BOOST_TEST(counted(emulator::counts.allocations, step) == 0);
    BOOST_TEST(counted(emulator::counts.waits, step) == 0);
    BOOST_TEST(optimizer_launches == 1);
  }
  BOOST_TEST(counted(emulator::counts.waits, [&] { x.to_vector(); }) == 1);
}

// It is larger than a reader's staging buffers, so they come round.
BOOST_AUTO_TEST_CASE(a_whole_batch_is_uploaded_while_a_step_is_queued) {
  constexpr hx::Index rows = 640;
  constexpr hx::Index width = 1024;
  const auto x = hx::full<hx::EigenCpu, float>({2 * rows, width}, 3);
  const hx::Cache cache(x, x);
  const long before = emulator::counts.uploaded_bytes;
  bool step_has_run = false;
  {
    auto readers_held = emulator::lock();
    const hx::BatchStream<Gpu, float> stream(cache, {.batch = rows, .steps = 1});
    emulator::enqueue(hx::cuda_stream(), [&] { step_has_run = true; });
    readers_held.unlock();
  }
  BOOST_TEST(emulator::counts.uploaded_bytes - before >= 2 * rows * width * 4);
  BOOST_TEST(!step_has_run);
  Gpu::synchronize();
}

// Each epoch is a window. The batches are read only at the end, so their copies stay queued.
BOOST_AUTO_TEST_CASE(a_place_is_filled_again_only_after_its_batch_is_taken) {
  hx::Rng rng(9);
  const auto x = hx::randn<hx::EigenCpu, float>({40, 4}, rng);
  const hx::Cache cache(x, x);
  const auto streamed = [&]<class B>(B /*tag*/) {
    hx::BatchStream<B, float> stream(cache, {.batch = 100, .steps = 5});
    hx::Tensor<B, float> all({500, 4});
    for (hx::Index first = 0; first < 500; first += 100)
      all.slice(first, first + 100).assign(stream.next().x);
    return all.to_vector();
  };
  BOOST_CHECK(streamed(Gpu{}) == streamed(hx::EigenCpu{}));
}

BOOST_AUTO_TEST_CASE(an_moe_layer_waits_once_forward_and_never_backward) {
  using Moe = hx::MoEFeedForward<Gpu, float>;
  hx::Rng rng(7);
  Moe moe({.n_embd = 4}, rng);
  const auto x = hx::randn<Gpu, float>({6, 4}, rng);
  hx::Tape<Gpu, Moe::tape_nodes + 1> tape;
  hx::Variable<Gpu, float> loss;
  const auto forward = [&] { loss = hx::rel_mse(tape, moe(tape, x).output, x); };
  BOOST_TEST(counted(emulator::counts.waits, forward) == 1);
  BOOST_TEST(counted(emulator::counts.waits, [&] { tape.backward(loss); }) == 0);
  BOOST_TEST(counted(emulator::counts.waits, [&] { moe(x); }) == 1);
}

#endif

BOOST_AUTO_TEST_SUITE_END()
