#pragma once

// What the example programs share: flags, and errors on stderr.

#include <CLI/CLI.hpp>
#include <exception>
#include <hyperexpert/expert.hpp>
#include <iostream>
#include <string>

namespace hx = hyperexpert;

namespace example {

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
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}

/// Where, and in which scalar type, a program computes.
struct Target {
  std::string device = "cpu";
  std::string dtype;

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
    hx::require(device == "cpu", "--device cuda: this program was built without CUDA");
    body.template operator()<hx::EigenCpu, float>();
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
