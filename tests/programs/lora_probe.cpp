// For tests/python/decoder: trains an adapter as peft is told to there.
//
//   lora_probe MODEL [ADAPTER EXAMPLES] OUT
//
// It takes ten steps on all the examples, packed, and prints their losses. OUT gets the model as
// `merged`, and before that its `adapter`.

#include <hyperexpert/tune.hpp>
#include <iomanip>
#include <iostream>

int main(int argc, char** argv) {
  namespace hx = hyperexpert;
  using B = hx::EigenCpu;
  if (argc != 3 && argc != 5) return 2;
  try {
    auto model = hx::load_decoder<B, float>(argv[1]);
    if (argc == 5) {
      hx::load_adapter(argv[2], model);
      model.set_recompute(true);
      const hx::Examples examples = hx::read_examples(argv[3], model);
      hx::AdamW optimizer(model, {.lr = 1e-3, .eps = 1e-6});
      hx::GrowingTape<B> tape;
      for (int step = 0; step < 10; ++step) {
        optimizer.zero_grad();
        std::cout << std::setprecision(9) << hx::backpropagate(model, tape, examples.all(), 32)
                  << '\n';
        optimizer.step();
      }
    }
    const std::filesystem::path out = argv[argc - 1];
    hx::save_adapter(out / "adapter", model);
    hx::merge_lora(model);
    hx::save_decoder(out / "merged", model);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
