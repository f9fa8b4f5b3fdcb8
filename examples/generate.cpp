// Streams text from a MicroDeepSeek, with or without distilled experts.

#include <cstdint>
#include <iostream>
#include <string>

#include "common/model_folder.hpp"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the flags are constants
  CLI::App app("Prints the prompt, and how the model goes on from it.");
  std::string folder;
  std::string prompt;
  std::string experts;
  hx::GenerateOptions options{.max_new_tokens = 200};
  std::uint64_t seed = 0;
  example::Target target;
  app.add_option("--model", folder, "A folder from train_lm")->required();
  app.add_option("--prompt", prompt, "The text to go on from")->required();
  app.add_option("--experts", experts, "A folder from distill");
  app.option_defaults()->always_capture_default();
  app.add_option("--max-new-tokens", options.max_new_tokens, "Bytes to add");
  app.add_option("--temperature", options.temperature, "0 always takes the likeliest byte");
  app.add_option("--top-k", options.top_k, "Draw from this many bytes; 0 is all");
  app.add_option("--top-p", options.top_p, "Draw from this much of the probability");
  app.add_option("--seed", seed, "For the draws");
  target.add_device_flag(app);

  return example::run(app, argc, argv, [&] {
    target.on_device([&]<class B, class T>() {
      const auto model = experts.empty() ? example::load_teacher<B, T>(folder)
                                         : example::load_spliced<B, T>(folder, experts);
      std::string unprinted = prompt;  // held back until the settings have proved good
      options.on_token = [&](std::int32_t token) {
        std::cout << std::exchange(unprinted, "") << static_cast<char>(token) << std::flush;
      };
      hx::Rng rng(seed);
      model.generate(example::to_tokens(prompt), options, rng);
      std::cout << unprinted << '\n';
    });
  });
}
