#pragma once

// Comparisons with the files that tests/golden/make_golden.py writes from PyTorch, in float64.

#include "hyperexpert/io.hpp"
#include "support/backend.hpp"

namespace support {

class Golden {
 public:
  explicit Golden(const std::string& name) : file_(path(name)) {}

  static std::filesystem::path path(const std::string& name) {
    return data_file("golden/" + name + ".safetensors");
  }

  template <class T = double>
  hx::Tensor<Backend, T> read(const std::string& name) const {
    return file_.read<Backend, T>(name);
  }

  template <class X>
  void check(const std::string& name, const X& actual, double limit) const {
    const double error = relative_error(actual, read(name));
    BOOST_TEST(error <= limit, name << " is off by " << error);
  }

  template <class Module>
  void check_gradients(const Module& module, double limit) const {
    hx::for_each_parameter(module, [&](std::string_view name, auto& parameter) {
      const std::string key = "grad." + std::string(name);
      BOOST_TEST(parameter.has_grad() == file_.contains(key), key);
      if (parameter.has_grad()) check(key, parameter.grad(), limit);
    });
  }

  /// Ten AdamW steps, each on the loss that loss_of() records.
  template <class Module, class LossOf>
  void check_training(const Module& module, hx::Recorder<Backend>& tape, const LossOf& loss_of,
                      double limit) const {
    hx::AdamW optimizer(module, {.lr = 1e-3});
    std::vector<double> losses;
    for (int step = 0; step < 10; ++step) {
      tape.clear();
      optimizer.zero_grad();
      const auto loss = loss_of();
      tape.backward(loss);
      optimizer.step();
      losses.push_back(loss.item());
    }
    check("losses", losses, limit);
    hx::for_each_parameter(module, [&](std::string_view name, auto& parameter) {
      check("trained." + std::string(name), parameter, limit);
    });
  }

 private:
  hx::Safetensors file_;
};

}  // namespace support
