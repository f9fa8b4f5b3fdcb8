#pragma once

// What the example programs share: flags, and errors on stderr.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <exception>
#include <hyperexpert/expert.hpp>
#include <iostream>
#include <new>
#include <stdexcept>
#include <string>
#include <system_error>

#include "flags.hpp"
#include "threads.hpp"

#ifdef __CUDACC__
#include <hyperexpert/cuda.hpp>
#endif

namespace hx = hyperexpert;

namespace example {

/// What to tell the user of an error.
inline std::string describe(const CLI::App& app, const std::exception& error) {
  const bool memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                      dynamic_cast<const std::length_error*>(&error) != nullptr;
  const std::string text = memory ? "out of memory" : with_flags(app, error.what());
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  if (system != nullptr && system->code() == std::errc::resource_unavailable_try_again)
    return "cannot start a thread: this job's limit on memory or on processes is reached";
  return text.starts_with("out of memory")
             ? text + "; choose smaller sizes, or allow this job more (ulimit -v, --mem)"
             : text;
}

/// Parses the flags and runs the body. Returns the exit status.
template <class Body>
int run(CLI::App& app, int argc, char** argv, const Body& body) {
  try {
    parse(app, argc, argv);
    use_allocated_threads();
    std::signal(SIGXFSZ, SIG_IGN);  // a limit on file sizes becomes an error that names the file
    body();
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& error) {
    std::cerr << "error: " << describe(app, error) << '\n';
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
