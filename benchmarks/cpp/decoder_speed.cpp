// A real model's speed. benchmarks/decoder.py sets it beside transformers' and llama.cpp's.

#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <hyperexpert/decoder.hpp>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "timing.hpp"

namespace hx = hyperexpert;

namespace {

using B = hx::EigenCpu;

/// Prints the task and its median seconds.
template <class Work>
void time_task(const std::string& task, double seconds, const Work& work) {
  std::vector<double> times = benchmark::time_iterations(work, seconds);
  std::sort(times.begin(), times.end());
  std::cout << task << ' ' << times[times.size() / 2] << '\n' << std::flush;
}

template <class T>
void measure(const std::string& folder, const std::vector<std::string>& tasks, double seconds) {
  const auto model = hx::load_decoder<B, T>(folder);
  hx::Rng rng(1);
  const auto tokens = [&](std::size_t count) {
    std::vector<std::int32_t> ids(count);
    for (auto& id : ids) id = static_cast<std::int32_t>(rng.below(model.options().vocab_size));
    return ids;
  };
  for (const std::string& task : tasks) {
    if (task == "prompt") {
      hx::DecoderCache<B, T> cache;
      time_task(task, seconds, [&, prompt = tokens(512)] {
        cache.clear();
        model.next_logits(prompt, cache);
      });
    } else if (task == "generate") {
      time_task(task, seconds,
                [&] { model.generate(tokens(1), {.max_new_tokens = 64, .top_k = 1}, rng); });
    } else {
      const hx::Tensor<B, std::int32_t> ids({2, 512}, tokens(1024));
      std::optional<hx::SGD> optimizer;
      if (task == "step") optimizer.emplace(model, hx::SGDOptions{.lr = 1e-6});
      hx::GrowingTape<B> tape;
      time_task(task, seconds, [&] {
        tape.clear();
        hx::for_each_parameter(model,
                               [](auto /*name*/, auto& parameter) { parameter.zero_grad(); });
        tape.backward(model(tape, ids, ids).loss);
        if (optimizer) optimizer->step();
      });
    }
  }
}

/// Replaces the ids in a .npy file by their logits.
void write_logits(const std::string& folder, const std::string& file) {
  hx::save_npy(file, hx::load_decoder<B, float>(folder)(hx::read_ids<B>(file)).logits);
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app(
      "Seconds to read 512 tokens, to generate 64, and for a gradient or a step on 2 x 512.");
  std::string folder;
  std::string dtype = "fp32";
  std::vector<std::string> tasks{"prompt", "generate", "step"};
  double seconds = 4;
  std::string logits;
  app.add_option("--model", folder, "A Hugging Face folder")->required();
  app.add_option("--dtype", dtype)->check(CLI::IsMember({"fp32", "bf16"}));
  app.add_option("--tasks", tasks)
      ->check(CLI::IsMember({"prompt", "generate", "gradient", "step"}));
  app.add_option("--seconds", seconds, "For each task")->check(CLI::PositiveNumber);
  app.add_option("--logits", logits, "Time nothing: turn the ids in this .npy file into logits");
  CLI11_PARSE(app, argc, argv);
  try {
    if (!logits.empty()) {
      write_logits(folder, logits);
    } else if (dtype == "fp32") {
      measure<float>(folder, tasks, seconds);
    } else {
      measure<hx::bfloat16>(folder, tasks, seconds);
    }
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
  return 0;
}
