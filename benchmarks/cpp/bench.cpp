// Times one kind of work, and prints a JSON line. peer.py is its twin in PyTorch, with the same
// flags.

#include <hyperexpert/micro_deepseek.hpp>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "../../examples/common/program.hpp"
#include "timing.hpp"

namespace {

struct Flags {
  std::string work;
  hx::GemmaHyperExpertOptions expert{.d = 2816, .c = 512, .r = 4, .b = 512};
  hx::Index tokens = 0;
  hx::Index experts = 4;
  bool lean = false;
  int threads = hx::cpu_threads();
  double seconds = 2;
};

template <class B, class Work>
std::vector<double> measure(const Flags& flags, const Work& work) {
  return benchmark::time_iterations(
      [&] {
        work();
        B::synchronize();
      },
      flags.seconds);
}

template <class B, class Module, class LossOf>
std::vector<double> measure_steps(const Flags& flags, const Module& module, const LossOf& loss_of) {
  hx::AdamW optimizer(module, {.lr = 1e-5, .lean = flags.lean});
  hx::Tape<B, 100> tape;
  return measure<B>(flags, [&] {
    tape.clear();
    optimizer.zero_grad();
    tape.backward(loss_of(tape));
    optimizer.step();
  });
}

template <class B, class T>
std::vector<double> measure_expert(const Flags& flags) {
  hx::Rng rng;
  const hx::GemmaHyperExpert<B, T> expert(flags.expert, rng);
  if (flags.work == "expert-token") {
    const auto x = hx::randn<B, T>({1, flags.expert.d}, rng);
    return measure<B>(flags, [&] { expert(x); });
  }
  const auto x = hx::randn<B, T>({flags.tokens > 0 ? flags.tokens : 512, flags.expert.d}, rng);
  const auto y = hx::randn<B, T>(x.shape(), rng);
  return measure_steps<B>(flags, expert,
                          [&](auto& tape) { return hx::rel_mse(tape, expert(tape, x), y); });
}

template <class B, class T>
std::vector<double> measure_model(const Flags& flags) {
  hx::Rng rng;
  const hx::MicroDeepSeek<B, T> model(
      {.vocab_size = 256, .block_size = 128, .num_experts = flags.experts}, rng);
  if (flags.work == "model-generate") {
    return measure<B>(flags, [&] { model.generate({0}, {.max_new_tokens = 120}, rng); });
  }
  const hx::Index tokens = flags.tokens > 0 ? flags.tokens : 2048;
  const hx::Shape shape{std::max<hx::Index>(tokens / 128, 1), std::min<hx::Index>(tokens, 128)};
  const auto random_ids = [&] {
    std::vector<std::int32_t> ids(shape.size());
    for (auto& id : ids) id = static_cast<std::int32_t>(rng.below(256));
    return hx::Tensor<B, std::int32_t>(shape, ids);
  };
  const auto ids = random_ids();
  const auto targets = random_ids();
  return measure_steps<B>(flags, model, [&](auto& tape) { return model(tape, ids, targets).loss; });
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Times one kind of work.");
  Flags flags;
  example::Target target;
  app.add_option("work", flags.work)
      ->required()
      ->check(CLI::IsMember({"expert-step", "expert-token", "model-step", "model-generate"}));
  app.option_defaults()->always_capture_default();
  app.add_option("--d", flags.expert.d);
  app.add_option("--c", flags.expert.c);
  app.add_option("--r", flags.expert.r);
  app.add_option("--b", flags.expert.b);
  app.add_flag_callback(
      "--gated", [&] { flags.expert.form = hx::GeneratorForm::gated; }, "The gated form");
  app.add_option("--top-k", flags.expert.top_k, "With --gated; 0 is all codes");
  app.add_option("--tokens", flags.tokens, "In a step: 512 for the expert, and 2048 for the model");
  app.add_option("--experts", flags.experts, "In the model's layers");
  app.add_flag("--lean", flags.lean, "AdamW's lean mode");
  app.add_option("--threads", flags.threads);
  app.add_option("--seconds", flags.seconds, "How long to time for")->check(example::positive);
  target.add_flags(app);

  return example::run(app, argc, argv, [&] {
    hx::set_cpu_threads(flags.threads);
    target.dispatch([&]<class B, class T>() {
      const auto seconds = flags.work.starts_with("expert") ? measure_expert<B, T>(flags)
                                                            : measure_model<B, T>(flags);
      std::cout << nlohmann::json{{"seconds", seconds},
                                  {"peak_bytes", benchmark::peak_resident_bytes()}}
                << '\n';
    });
  });
}
