// Tokens per second of one expert that decodes a token at a time, by the length of its chunks.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <hyperexpert/expert.hpp>
#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

#include "timing.hpp"

namespace hx = hyperexpert;

namespace {

using B = hx::EigenCpu;

/// From the median time of `tokens` calls, so that each sample generates U and V once.
template <class Decode>
void print_rate(const std::string& name, hx::Index tokens, double seconds, const Decode& decode) {
  std::vector<double> times = benchmark::time_iterations(
      [&] {
        for (hx::Index i = 0; i < tokens; ++i) decode();
      },
      seconds);
  std::sort(times.begin(), times.end());
  std::cout << std::left << std::setw(12) << name << std::right << std::fixed
            << std::setprecision(1) << std::setw(12)
            << static_cast<double>(tokens) / times[times.size() / 2] << " tokens/s\n";
}

template <class T>
void measure(hx::GemmaHyperExpertOptions sizes, const std::vector<hx::Index>& chunks,
             double seconds) {
  hx::Rng rng(1);
  const auto x = hx::randn<B, T>({1, sizes.d}, rng);
  for (const hx::Index chunk : chunks) {
    sizes.chunk = chunk;
    const hx::GemmaHyperExpert<B, T> expert(sizes, rng);
    hx::ExpertCache<B, T> cache;
    print_rate("L = " + std::to_string(chunk), chunk, seconds, [&] { expert.decode(x, cache); });
  }
  const hx::GemmaHyperExpert<B, T> expert({.d = sizes.d, .c = 1, .r = 1, .b = sizes.b}, rng);
  print_rate("base alone", 1, seconds, [&] { expert.base(x); });
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Times decoding with one expert, by default of the flagship's sizes.");
  app.option_defaults()->always_capture_default();
  hx::GemmaHyperExpertOptions sizes{.d = 2816, .c = 9728, .r = 4, .b = 512};
  std::vector<hx::Index> chunks{1, 4, 16};
  std::string dtype = "fp32";
  double seconds = 1;
  app.add_option("--d", sizes.d, "The model's width");
  app.add_option("--c", sizes.c, "The width of the generators' code");
  app.add_option("--r", sizes.r, "The rank of the generated expert");
  app.add_option("--b", sizes.b, "The width of the dense base");
  app.add_flag("--normalize", sizes.normalize, "Normalise each token inside the expert");
  app.add_option("--chunk", chunks, "The chunk lengths")->delimiter(',');
  app.add_option("--dtype", dtype, "The scalar type")->check(CLI::IsMember({"fp32", "bf16"}));
  app.add_option("--seconds", seconds, "For each line")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  try {
    (dtype == "bf16" ? measure<hx::bfloat16> : measure<float>)(sizes, chunks, seconds);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
