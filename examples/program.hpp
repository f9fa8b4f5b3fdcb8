#pragma once

// What the example programs share: flags, and errors on stderr.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <hyperexpert/expert.hpp>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#ifdef __CUDACC__
#include <hyperexpert/cuda.hpp>
#endif

namespace hx = hyperexpert;

namespace example {

/// For a flag's check(). CLI11's own names a range that ends at 1.8e308.
inline const CLI::Validator positive(
    [](const std::string& text) {
      return CLI::PositiveNumber(text).empty() ? "" : "must be above 0, but is " + text;
    },
    "> 0");

/// The library's messages name options, as in `buffer_mib`. This names the app's flags instead.
inline std::string with_flags(const CLI::App& app, std::string text) {
  std::vector<std::pair<std::string, std::string>> spellings{
      {"T = bfloat16", "--dtype bf16"}, {"the option uint16_is_bfloat16", "--uint16-is-bf16"}};
  for (const CLI::Option* option : app.get_options()) {
    std::string name = option->get_single_name();
    std::replace(name.begin(), name.end(), '-', '_');
    spellings.emplace_back(std::string(1, '`').append(name).append(1, '`'), option->get_name());
  }
  for (const auto& [name, flag] : spellings) {
    for (auto at = text.find(name); at != std::string::npos; at = text.find(name, at))
      text.replace(at, name.size(), flag);
  }
  return text;
}

/// Parses the flags and runs the body. Returns the exit status.
template <class Body>
int run(CLI::App& app, int argc, char** argv, const Body& body) {
  try {
    app.parse(argc, argv);
    body();
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& error) {
    std::cerr << "error: " << with_flags(app, error.what()) << '\n';
    return 1;
  }
}

/// Where, and in which scalar type, a program computes.
struct Target {
  std::string device = "cpu";
  std::string dtype;
  int local_rank = 0;  // a machine's processes take its GPUs in turn

  void add_device_flag(CLI::App& app) {
    app.add_option("--device", device, "Where to compute")
        ->check(CLI::IsMember({"cpu", "cuda"}))
        ->capture_default_str();
  }

  void add_flags(CLI::App& app) {
    add_device_flag(app);
    app.add_option("--dtype", dtype, "The scalar type; by default fp32 on a CPU and bf16 on a GPU")
        ->check(CLI::IsMember({"fp32", "bf16"}));
  }

  /// Calls body.template operator()<B, T>(), in the device's default type.
  template <class Body>
  void on_device(const Body& body) const {
    if (device == "cpu") return body.template operator()<hx::EigenCpu, float>();
#ifdef __CUDACC__
    hx::set_cuda_device(local_rank % std::max(hx::cuda_device_count(), 1));
    body.template operator()<hx::CublasGpu, hx::bfloat16>();
#else
    throw hx::Error("--device cuda: this program was built without CUDA");
#endif
  }

  /// The same in the type that --dtype names.
  template <class Body>
  void dispatch(const Body& body) const {
    on_device([&]<class B, class Default>() {
      if (dtype.empty()) return body.template operator()<B, Default>();
      if (dtype == "bf16") return body.template operator()<B, hx::bfloat16>();
      body.template operator()<B, float>();
    });
  }
};

}  // namespace example
