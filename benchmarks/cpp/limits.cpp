// Measures this machine's arithmetic peak and read bandwidth, on OpenMP's threads. Prints JSON.

#include <algorithm>
#include <hyperexpert/expert.hpp>
#include <iostream>

#include "timing.hpp"

namespace hx = hyperexpert;
namespace cpu = hx::detail::cpu;

namespace {

volatile float sink = 0;  // keeps the compiler from dropping the work

template <class Isa, int Count>
HX_INLINE void consume(typename Isa::Vector (&sums)[Count]) {
  HX_UNROLL
  for (int i = 1; i < Count; ++i) Isa::add(sums[0], sums[i]);
  float lanes[Isa::lanes];
  Isa::store(lanes, sums[0]);
  sink = lanes[0];
}

/// The best rate of several runs of work(thread) on all threads, each doing `amount`.
template <class Work>
double best_rate(double amount, const Work& work) {
  const auto times =
      benchmark::time_iterations([&] { cpu::parallel_for(hx::cpu_threads(), work); }, 0.4);
  return amount * hx::cpu_threads() / *std::min_element(times.begin(), times.end());
}

/// Multiply-adds on registers alone, in enough chains to hide their latency.
template <class Isa>
double peak_flops(int products_per_lane = 1) {
  constexpr int chains = 14;
  constexpr int rounds = 5'000'000;
  return best_rate(2.0 * products_per_lane * Isa::lanes * chains * rounds,
                   [](hx::Index /*thread*/) {
                     Isa::run([] {
                       typename Isa::Vector sums[chains];
                       typename Isa::Vector factor;
                       Isa::broadcast(factor, sink * 0 + 1);
                       HX_UNROLL
                       for (int i = 0; i < chains; ++i)
                         Isa::broadcast(sums[i], static_cast<float>(i));
                       for (int round = 0; round < rounds; ++round) {
                         HX_UNROLL
                         for (auto& sum : sums) Isa::multiply_add(sum, factor, factor);
                       }
                       consume<Isa>(sums);
                     });
                   });
}

/// Each thread sums its share of the memory, as `Streams` runs side by side.
template <class Isa, int Streams>
double read_rate(const hx::Tensor<hx::EigenCpu, float>& memory) {
  const hx::Index length = memory.size() / hx::cpu_threads() / Streams / 1024 * 1024 - 80;
  return best_rate(4.0 * Streams * static_cast<double>(length), [&](hx::Index thread) {
    Isa::run([&] {
      const float* first = memory.data() + thread * Streams * length;
      typename Isa::Vector sums[Streams] = {};
      for (hx::Index i = 0; i < length; i += Isa::lanes) {
        HX_UNROLL
        for (int stream = 0; stream < Streams; ++stream) {
          typename Isa::Vector values;
          Isa::load(values, first + stream * length + i);
          Isa::add(sums[stream], values);
        }
      }
      consume<Isa>(sums);
    });
  });
}

template <class Isa>
void report(double bf16_peak = 0) {
  const auto memory = hx::full<hx::EigenCpu, float>({1 << 28}, 1);
  const double peak = peak_flops<Isa>();
  std::cout << R"({"isa": ")" << to_string(hx::cpu_isa()) << R"(", "fp32": )" << peak
            << R"(, "bf16": )" << std::max(peak, bf16_peak) << R"(, "read": )"
            << std::max({read_rate<Isa, 2>(memory), read_rate<Isa, 4>(memory),
                         read_rate<Isa, 8>(memory)})
            << "}\n";
}

void measure() {
#ifdef HX_X86
  switch (hx::cpu_isa()) {
    case hx::CpuIsa::avx512_bf16:
      return report<cpu::Avx512>(peak_flops<cpu::Avx512Bf16>(2));
    case hx::CpuIsa::avx512_vnni:
      return report<cpu::Avx512>(peak_flops<cpu::Avx512Vnni>(2));
    case hx::CpuIsa::avx512:
      return report<cpu::Avx512>(peak_flops<cpu::Avx512Fixed>(2));
    case hx::CpuIsa::avx_vnni:
      return report<cpu::Avx2>(peak_flops<cpu::AvxVnni>(2));
    case hx::CpuIsa::avx2:
      return report<cpu::Avx2>(peak_flops<cpu::Avx2Fixed>(2));
    default:
      break;
  }
#elif defined(HX_NEON)
  if (hx::cpu_isa() == hx::CpuIsa::neon_bf16)
    return report<cpu::Neon>(peak_flops<cpu::NeonBf16>(2));
  if (hx::cpu_isa() == hx::CpuIsa::neon) return report<cpu::Neon>();
#endif
  report<cpu::Plain<float>>();
}

}  // namespace

int main() try { measure(); } catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
