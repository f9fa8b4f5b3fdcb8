// Every call that releases promise to keep, on the GPU where nvcc builds it. Fails unless it
// learns.

#include <cmath>
#include <hyperexpert/io.hpp>
#include <hyperexpert/micro_deepseek.hpp>
#include <iostream>

#ifdef __CUDACC__
#include <hyperexpert/cuda.hpp>
using B = hyperexpert::CublasGpu;
#else
using B = hyperexpert::EigenCpu;
#endif

namespace hx = hyperexpert;

namespace {

static_assert(hx::expert_params(2816, 9728, 4, 512) == 249'443'072);

/// loss_of(tape) must fall.
template <std::size_t Nodes, class Module, class LossOf>
void train(const char* name, const Module& module, const LossOf& loss_of) {
  hx::AdamW optimizer(module, {.lr = 1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8});
  optimizer.set_lr(1e-2);
  hx::Tape<B, Nodes> tape;
  std::vector<double> losses;
  while (losses.size() < 20) {
    tape.clear();
    optimizer.zero_grad();
    const auto loss = loss_of(tape);
    tape.backward(loss);
    const double norm = hx::clip_grad_norm(module, 1.0);
    hx::require(std::isfinite(norm), name, ": the gradient is not finite");
    optimizer.step();
    losses.push_back(loss.item());
  }
  hx::require(losses.back() < 0.9 * losses.front(), name, " does not learn");
}

}  // namespace

int main() try {
  hx::Rng rng(7);
  hx::SafetensorsWriter writer;
  writer.add("x", hx::randn<B, double>({3, 5, 16}, rng));
  writer.add("ids", hx::Tensor<B, std::int64_t>({1, 4}, {3, 1, 4, 1}));
  writer.write("inputs.safetensors");
  hx::Safetensors inputs("inputs.safetensors");
  const auto x = inputs.read<B, float>("x");
  const auto y = hx::randn<B, float>(x.shape(), rng);
  const auto ids = inputs.read<B, std::int32_t>("ids");

  using Expert = hx::GemmaHyperExpert<B, float>;
  const Expert expert({.d = 16, .c = 12, .r = 3, .b = 20}, rng);
  train<Expert::tape_nodes + 1>("the expert", expert,
                                [&](auto& tape) { return hx::rel_mse(tape, expert(tape, x), y); });
  Expert copy(expert.options(), rng);
  hx::save("expert.safetensors", expert);
  hx::load("expert.safetensors", copy);
  hx::require(copy(x).to_vector() == expert(x).to_vector(), "the loaded expert differs");

  using Moe = hx::MoEFeedForward<B, float>;
  const Moe moe({.n_embd = 16, .num_experts = 3, .top_k = 2, .dropout = 0.1}, rng);
  train<Moe::tape_nodes + 2>("the MoE layer", moe, [&](auto& tape) {
    const auto routed = moe(tape, x);
    return hx::add(tape, hx::rel_mse(tape, routed.output, y), routed.router_loss);
  });
  hx::Index parameters = 0;
  hx::for_each_parameter(moe, [&](std::string_view /*name*/, auto& p) { parameters += p.size(); });
  hx::require(parameters == moe.footprint(), "a parameter was not visited once");

  using Model = hx::MicroDeepSeek<B, float>;
  const Model model({.vocab_size = 9, .block_size = 4, .n_layer = 1, .n_embd = 16}, rng);
  train<Model::tape_nodes(1)>("the model", model,
                              [&](auto& tape) { return model(tape, ids, ids).loss; });
  const auto text = model.generate({3}, {.max_new_tokens = 6, .temperature = 1, .top_k = 4}, rng);
  hx::require(text.size() == 7, "generate made ", text.size(), " tokens");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
