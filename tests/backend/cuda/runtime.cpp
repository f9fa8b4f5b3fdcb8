// The GPU back end's memory, copies, errors and threads.

#include "support/backend.hpp"

#include <cstdlib>
#include <iostream>
#include <numeric>
#include <thread>

/// With no GPU the program ends here, with the status that CTest reports as skipped.
struct NeedsGpu {
  NeedsGpu() {
    if (hx::cuda_device_count() > 0 || std::getenv("HX_TEST_WITHOUT_GPU") != nullptr) return;
    std::cout << "skipped: there is no GPU" << std::endl;  // NOLINT(performance-avoid-endl)
    std::_Exit(77);
  }
};
BOOST_TEST_GLOBAL_FIXTURE(NeedsGpu);

BOOST_AUTO_TEST_SUITE(without_gpu, *boost::unit_test::disabled())

BOOST_AUTO_TEST_CASE(every_use_names_what_is_missing) {
  int count = 0;
  const bool has_driver = cudaGetDeviceCount(&count) == cudaErrorNoDevice;
  const char* message = has_driver ? "no CUDA device" : "no CUDA driver";
  BOOST_TEST(hx::cuda_device_count() == 0);
  support::check_error([] { hx::zeros<hx::CublasGpu, float>({1}); }, {message});
  support::check_error([] { hx::set_cuda_device(0); }, {message});
  support::check_error([] { hx::CublasGpu::synchronize(); }, {message});
}

BOOST_AUTO_TEST_SUITE_END()

BOOST_AUTO_TEST_SUITE(gpu_runtime)

using Gpu = hx::CublasGpu;
using Ints = hx::Tensor<Gpu, std::int32_t>;
using hx::Index;

std::vector<std::int32_t> counting(Index size, std::int32_t first = 0) {
  std::vector<std::int32_t> numbers(size);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

BOOST_AUTO_TEST_CASE(a_process_keeps_its_device) {
  Gpu::synchronize();
  hx::set_cuda_device(0);
  support::check_error([] { hx::set_cuda_device(1); }, {"device 1", "device 0 is already in use"});
}

BOOST_AUTO_TEST_CASE(running_out_of_memory_gives_the_bytes_and_breaks_nothing) {
  support::check_error([] { Ints::uninitialized({Index{1} << 40}); },
                       {"out of GPU memory", "4398046511104 bytes"});
  BOOST_TEST(cudaGetLastError() == cudaSuccess);
  BOOST_TEST(Ints({3}).to_vector() == std::vector<std::int32_t>(3));
}

BOOST_AUTO_TEST_CASE(tensors_move_between_back_ends) {
  const hx::Tensor<hx::EigenCpu, std::int32_t> start({2, 3}, counting(6));
  const auto back = hx::copy_to<hx::EigenCpu>(hx::copy_to<Gpu>(start));
  BOOST_TEST(back.shape() == start.shape());
  BOOST_TEST(back.to_vector() == counting(6));
}

BOOST_AUTO_TEST_CASE(a_copy_may_overlap_its_source) {
  const Ints numbers({1000}, counting(1000));
  numbers.slice(1, 1000).assign(numbers.slice(0, 999));
  BOOST_TEST(numbers.slice(1, 1000).to_vector() == counting(999));
}

BOOST_AUTO_TEST_CASE(uploads_survive_the_ring_turning_and_growing) {
  std::vector<Ints> sent;
  for (const Index size : {200'000, 200'000, 5, 200'000, 200'000, 200'000, 200'000, 700'000, 9}) {
    sent.emplace_back(hx::Shape{size}, counting(size, static_cast<std::int32_t>(sent.size())));
  }
  std::int32_t first = 0;
  for (const Ints& tensor : sent)
    BOOST_CHECK(tensor.to_vector() == counting(tensor.size(), first++));
}

BOOST_AUTO_TEST_CASE(an_upload_may_be_larger_than_a_page) {
  std::vector<std::int32_t> large(17 << 20);
  const std::vector<std::int32_t> marks = counting(4, 1);
  std::copy(marks.begin(), marks.end(), large.begin() + (16 << 20) - 2);
  large.back() = 9;
  const Ints sent({std::ssize(large)}, large);
  BOOST_TEST(sent.slice((16 << 20) - 2, (16 << 20) + 2).to_vector() == marks);
  BOOST_TEST(sent.slice(sent.size() - 1, sent.size()).item() == 9);
}

BOOST_AUTO_TEST_CASE(a_tensor_outlives_the_thread_that_made_it) {
  Ints made[3];
  for (Ints& tensor : made) {
    std::thread([&] { tensor = Ints({100}, counting(100)).clone(); }).join();
  }
  for (const Ints& tensor : made) BOOST_TEST(tensor.to_vector() == counting(100));
  std::thread([&] { made[0] = {}; }).join();

  static const Ints released_at_exit({100});
}

BOOST_AUTO_TEST_CASE(a_fault_surfaces_once_at_its_threads_next_read) {
  const auto zeros = hx::zeros<Gpu, float>({4});
  hx::Recorder<Gpu> recorder;
  hx::rel_mse(recorder, zeros, zeros);
  std::vector<float> seen_elsewhere;
  std::thread([&] { seen_elsewhere = zeros.to_vector(); }).join();
  BOOST_TEST(seen_elsewhere.size() == 4);
  support::check_error([&] { zeros.to_vector(); }, {"rel_mse", "all 4 targets are zero"});
  BOOST_CHECK_NO_THROW(Gpu::synchronize());
}

#ifdef HX_EMULATED_CUDA
BOOST_AUTO_TEST_CASE(a_refused_allocation_is_tried_again_after_trimming_the_pool) {
  static_cast<void>(Ints({3}));  // leaves a free in the queue
  emulator::pool_is_fragmented = true;
  BOOST_TEST(Ints({3}, counting(3)).to_vector() == counting(3));
  BOOST_TEST(cudaGetLastError() == cudaSuccess);
  emulator::pool_is_fragmented = false;
}

BOOST_AUTO_TEST_CASE(unused_memory_goes_back_to_the_driver_on_request) {
  const Ints kept({3}, counting(3));
  static_cast<void>(Ints({3}));
  emulator::pool_is_fragmented = true;
  hx::release_cuda_memory();
  int has_pools = 0;  // without one, there is nothing to trim
  BOOST_TEST(cudaDeviceGetAttribute(&has_pools, cudaDevAttrMemoryPoolsSupported, 0) == cudaSuccess);
  BOOST_TEST(emulator::pool_is_fragmented.exchange(false) == (has_pools == 0));
  BOOST_TEST(kept.to_vector() == counting(3));
}

BOOST_AUTO_TEST_CASE(tf32_is_used_only_when_allowed) {
  const auto x = hx::full<Gpu, float>({2, 2}, 1);
  hx::Recorder<Gpu> recorder;
  for (const bool allowed : {true, false}) {
    hx::allow_tf32(allowed);
    hx::linear(recorder, x, x);
    BOOST_TEST(emulator::counts.tf32_products == 1);
  }
}
#else
BOOST_AUTO_TEST_CASE(a_product_may_have_more_than_two_billion_elements,
                     *boost::unit_test::label("large")) {
  constexpr Index side = 47'000;
  auto x = hx::full<Gpu, hx::bfloat16>({side, 8}, 1);
  x.slice(side - 1, side).assign(hx::full<Gpu, hx::bfloat16>({1, 8}, 2));
  const auto bias = hx::full<Gpu, hx::bfloat16>({side}, 3);
  auto c = x.uninitialized({side * side});
  hx::multiply_matrices<Gpu>(
      hx::Product<hx::bfloat16>{side, side, 8, hx::matrix(x.data(), 8), hx::transposed(x.data(), 8),
                                c.mutable_data(), side, nullptr, bias.data()});
  BOOST_TEST(c.slice(0, 1).item() == 11);
  BOOST_TEST(c.slice(c.size() - 1, c.size()).item() == 35);
}
#endif

BOOST_AUTO_TEST_SUITE_END()
