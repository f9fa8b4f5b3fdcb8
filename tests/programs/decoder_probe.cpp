// For tests/python/decoder: runs the design's snippet on a model's folder, and writes what
// transformers can be compared with.
//
//   decoder_probe MODEL INPUTS OUT [expert | halved]
//
// INPUTS has `ids` and `targets`. OUT gets results.safetensors, the model as `before`, and as
// `after` one step of SGD at a rate of 1024. The last word first replaces layer 1's block.

#include <hyperexpert/decoder.hpp>
#include <iostream>
#include <string_view>

namespace hx = hyperexpert;

namespace {

using B = hx::EigenCpu;
using Model = hx::Decoder<B, float>;

/// With only the first half of each MLP's neurons.
hx::HyperBlock<B, float> halved(const hx::HyperBlock<B, float>& block) {
  auto tensors = block.tensors();
  for (auto& [name, tensor] : tensors) {
    if (name.ends_with("down.weight")) {
      auto rows = tensor.reshape({2 * tensor.shape()[0], tensor.shape()[1] / 2});
      tensor = hx::Tensor<B, float>(tensor.shape().with(1, rows.shape()[1]));
      for (hx::Index i = 0; i < tensor.shape()[0]; ++i)
        tensor.slice(i, i + 1).assign(rows.slice(2 * i, 2 * i + 1));
    } else if (name.find(".gate.") != std::string::npos || name.find(".up.") != std::string::npos) {
      tensor = tensor.slice(0, tensor.shape()[0] / 2);
    }
  }
  return {block.form, tensors};
}

void probe(Model& model, const hx::Safetensors& inputs, const std::filesystem::path& out) {
  const auto ids = inputs.read<B, std::int32_t>("ids");
  const auto targets = inputs.read<B, std::int32_t>("targets");
  hx::save_decoder(out / "before", model);

  hx::SafetensorsWriter results;
  results.add("logits", model(ids).logits);
  results.add("x", model.capture(ids, 1).x);
  results.add("y", model.capture(ids)[1].y);
  hx::Rng rng(1);
  const auto text = model.generate(
      ids.slice(0, 1).to_vector(),
      {.max_new_tokens = 12, .temperature = 1.0, .top_k = 1, .stop_at_end = false}, rng);
  results.add("text", hx::Tensor<B, std::int32_t>({std::ssize(text)}, text));

  const Model rounded = hx::load_decoder<B, float>(out / "before", {.weights = hx::Weights::int8});
  results.add("int8_logits", rounded(ids).logits);

  hx::SGD optimizer(model, {.lr = 1024});
  hx::GrowingTape<B> tape;
  results.add("taped_logits", model(tape, ids).logits.to_tensor());
  const auto prediction = model(tape, ids, targets);
  results.add("loss", prediction.loss.to_tensor());
  tape.backward(prediction.loss);
  optimizer.step();
  hx::save_decoder(out / "after", model);
  results.write(out / "results.safetensors");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  try {
    Model model = hx::load_decoder<B, float>(argv[1]);
    const std::string_view change = argc > 4 ? argv[4] : "";
    if (change == "halved") model.splice(1, halved(model.block(1)));
    if (change == "expert") {
      hx::Rng rng(2);
      const hx::GemmaHyperExpertOptions sizes{
          .d = model.options().n_embd, .c = 5, .r = 2, .b = 3, .normalize = true};
      hx::for_each_parameter(model.splice(1, hx::GemmaHyperExpert<B, float>(sizes, rng)),
                             [&](auto /*name*/, auto& p) {
                               p.value().assign(hx::randn<B, float>(p.shape(), rng, 0.2));
                             });
    }
    probe(model, hx::Safetensors(argv[2]), argv[3]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
