// A real model's speed. benchmarks/decoder.py sets it beside transformers' and llama.cpp's.

#include <algorithm>
#include <hyperexpert/decoder.hpp>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "../../examples/common/program.hpp"
#include "timing.hpp"

namespace {

/// Prints the task and its median seconds.
template <class B, class Work>
void time_task(const std::string& task, double seconds, const Work& work) {
  std::vector<double> times = benchmark::time_iterations(
      [&] {
        work();
        B::synchronize();
      },
      seconds);
  std::sort(times.begin(), times.end());
  std::cout << task << ' ' << times[times.size() / 2] << '\n' << std::flush;
}

template <class B, class T>
void measure(const hx::Decoder<B, T>& model, const std::vector<std::string>& tasks,
             double seconds) {
  hx::Rng rng(1);
  const auto tokens = [&](std::size_t count) {
    std::vector<std::int32_t> ids(count);
    for (auto& id : ids) id = static_cast<std::int32_t>(rng.below(model.options().vocab_size));
    return ids;
  };
  for (const std::string& task : tasks) {
    if (task == "prompt") {
      hx::DecoderCache<B, T> cache;
      time_task<B>(task, seconds, [&, prompt = tokens(512)] {
        cache.clear();
        model.next_logits(prompt, cache);
      });
    } else if (task == "generate") {
      time_task<B>(task, seconds, [&] {
        model.generate(tokens(1), {.max_new_tokens = 64, .top_k = 1, .stop_at_end = false}, rng);
      });
    } else {
      const hx::Tensor<B, std::int32_t> ids({2, 512}, tokens(1024));
      std::optional<hx::SGD> optimizer;
      if (task == "step") optimizer.emplace(model, hx::SGDOptions{.lr = 1e-6});
      hx::GrowingTape<B> tape;
      time_task<B>(task, seconds, [&] {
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
template <class B, class T>
void write_logits(const hx::Decoder<B, T>& model, const std::string& file) {
  hx::save_npy(file, hx::cast<float>(model(hx::read_ids<B>(file)).logits));
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app(
      "Seconds to read 512 tokens, to generate 64, and for a gradient or a step on 2 x 512.");
  std::string folder;
  example::Target target;
  std::vector<std::string> tasks{"prompt", "generate", "step"};
  double seconds = 4;
  std::string logits;
  app.add_option("--model", folder, "A Hugging Face folder")->required();
  target.add_flags(app);
  app.add_option("--tasks", tasks)
      ->check(CLI::IsMember({"prompt", "generate", "gradient", "step"}));
  app.add_option("--seconds", seconds, "For each task")->check(CLI::PositiveNumber);
  app.add_option("--logits", logits, "Time nothing: turn the ids in this .npy file into logits");
  bool int8 = false;
  bool rounded = false;
  app.add_flag("--int8", int8, "Hold the weights in 8 bits");
  app.add_flag("--rounded", rounded, "Under hx::Bf16Products");
  return example::run(app, argc, argv, [&] {
    target.dispatch([&]<class B, class T>() {
      const hx::Bf16Products products(rounded);
      const auto model = hx::load_decoder<B, T>(
          folder, {.weights = int8 ? hx::Weights::int8 : hx::Weights::stored});
      if (!logits.empty()) return write_logits(model, logits);
      measure(model, tasks, seconds);
      std::cout << "peak_bytes " << benchmark::peak_resident_bytes() << '\n';
    });
  });
}
