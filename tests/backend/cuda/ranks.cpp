// Gradients between two ranks, each with an emulated GPU.

#include "support/backend.hpp"

#include <cstring>
#include <memory>
#include <string>

#include "hyperexpert/mpi/gradients.hpp"

#if defined(HX_EMULATED_CUDA) && defined(HYPEREXPERT_WITH_NCCL)

BOOST_AUTO_TEST_SUITE(gpu_ranks)

using Gpu = hx::CublasGpu;
using hx::Index;

/// In MPI's place.
class Pair final : public hx::detail::Collectives {
 public:
  explicit Pair(int rank) : rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return 2; }
  std::shared_ptr<const Collectives> split(int /*color*/) const override { return {}; }
  std::shared_ptr<const Collectives> node() const override { return std::make_shared<Pair>(rank_); }

  void sum(hx::DType dtype, void* values, Index count) const override {
    if (dtype == hx::DType::fp32) return add(static_cast<float*>(values), count);
    if (dtype == hx::DType::fp64) return add(static_cast<double*>(values), count);
    if (dtype == hx::DType::int32) return add(static_cast<std::int32_t*>(values), count);
    add(static_cast<std::int64_t*>(values), count);
  }

  void broadcast(void* bytes, Index count) const override {
    const std::string other = swap(bytes, static_cast<std::size_t>(count));
    if (rank_ == 1) other.copy(static_cast<char*>(bytes), other.size());
  }

 private:
  static std::string swap(const void* data, std::size_t bytes) {
    return emulator::swap(emulator::Wire::host, {static_cast<const char*>(data), bytes});
  }

  template <class A>
  static void add(A* values, Index count) {
    std::vector<A> other(static_cast<std::size_t>(count));
    const std::size_t bytes = other.size() * sizeof(A);
    std::memcpy(other.data(), swap(values, bytes).data(), bytes);
    for (const A term : other) *values++ += term;
  }

  int rank_;
};

struct Parts {
  hx::Parameter<Gpu, hx::bfloat16> narrow{hx::zeros<Gpu, hx::bfloat16>({70})};
  hx::Parameter<Gpu, float> on_one{hx::zeros<Gpu, float>({3})};
  hx::Parameter<Gpu, float> nowhere{hx::zeros<Gpu, float>({1})};
  hx::Parameter<Gpu, double> wide{hx::zeros<Gpu, double>({5})};

  void visit(auto&& member) const {
    member("narrow", narrow);
    member("on_one", on_one);
    member("nowhere", nowhere);
    member("wide", wide);
  }
};

/// first, first + step, …
std::vector<double> ramp(Index size, double first, double step) {
  std::vector<double> values(size);
  for (Index i = 0; i < size; ++i) values[i] = first + step * static_cast<double>(i);
  return values;
}

template <class T>
void give(hx::Parameter<Gpu, T>& parameter, double first) {
  std::vector<T> values;
  for (const double value : ramp(parameter.size(), first, 1))
    values.push_back(static_cast<T>(value));
  parameter.grad_sink();
  parameter.grad().assign(values);
}

struct Traffic {
  long through_host = 0;  // bytes
  long all_reduces = 0;
  long waits = 0;
  long allocations = 0;

  static Traffic so_far() {
    const emulator::Counts& counts = emulator::counts;
    return {counts.uploaded_bytes + counts.downloaded_bytes, counts.all_reduces, counts.waits,
            counts.allocations};
  }
};

/// Of rank 0's second step, in messages of 32 floats.
Traffic sum_on_two_ranks(bool share_a_gpu) {
  Traffic traffic;
  Gpu::synchronize();
  BOOST_TEST(emulator::on_two_ranks([&](int rank) {
    emulator::pci_bus = share_a_gpu ? 0 : rank;
    const hx::Communicator ranks(std::make_shared<Pair>(rank));
    Parts parts;
    bool right = true;
    for (int step = 0; step < 2; ++step) {
      give(parts.narrow, 2 * rank);
      give(parts.on_one, 7);
      give(parts.wide, 0.5 + rank);
      if (rank == 0) parts.on_one.zero_grad();
      const Traffic before = Traffic::so_far();
      hx::all_reduce_gradients(ranks, parts, 128);
      const Traffic after = Traffic::so_far();
      traffic = {after.through_host - before.through_host, after.all_reduces - before.all_reduces,
                 after.waits - before.waits, after.allocations - before.allocations};
      Gpu::synchronize();
      right = right && support::values(parts.narrow.grad()) == ramp(70, 2, 2) &&
              support::values(parts.on_one.grad()) == ramp(3, 7, 1) &&
              support::values(parts.wide.grad()) == ramp(5, 2, 2) && !parts.nowhere.has_grad();
    }
    return right;
  }));
  return traffic;
}

BOOST_AUTO_TEST_CASE(no_gradient_passes_through_the_host) {
  const Traffic traffic = sum_on_two_ranks(false);
  BOOST_TEST(traffic.through_host == 0);
  BOOST_TEST(traffic.all_reduces == 4);
  BOOST_TEST(traffic.waits == 0);
  BOOST_TEST(traffic.allocations == 0);
}

BOOST_AUTO_TEST_CASE(ranks_that_share_a_gpu_sum_on_the_host) {
  const Traffic traffic = sum_on_two_ranks(true);
  BOOST_TEST(traffic.through_host >= 2 * (73 * 4 + 5 * 8));
  BOOST_TEST(traffic.all_reduces == 0);
}

BOOST_AUTO_TEST_CASE(a_rank_that_fails_does_not_wait_for_the_other) {
  Gpu::synchronize();
  BOOST_TEST(emulator::on_two_ranks([](int rank) {
    emulator::pci_bus = rank;
    auto values = hx::zeros<Gpu, float>({4});
    try {
      const hx::Communicator ranks(std::make_shared<Pair>(rank));
      const auto* link = hx::detail::link_of<Gpu::Link>(ranks);
      if (rank == 0) link->sum(values.mutable_data(), 4);
      throw hx::Error("an error");
    } catch (const hx::Error&) {
      return values.to_vector() == std::vector<float>(4);
    }
  }));
}

BOOST_AUTO_TEST_SUITE_END()

#endif
