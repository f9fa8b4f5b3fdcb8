// Every call that releases promise to keep, on the GPU where nvcc builds it. Fails unless it
// learns.

#include <cmath>
#include <hyperexpert/distill.hpp>
#include <hyperexpert/io.hpp>
#include <hyperexpert/micro_deepseek.hpp>
#include <iostream>

#ifdef HYPEREXPERT_WITH_MPI
#include <hyperexpert/mpi.hpp>
#endif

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

/// distill.hpp, on the ranks given.
void distill(hx::Rng& rng, const hx::Communicator& ranks) {
  const auto x = hx::randn<hx::EigenCpu, float>({200, 8}, rng);
  auto y = x.clone();
  for (float& value : y.mutable_span()) value *= 2;
  std::filesystem::create_directory("cache");
  hx::save_npy("cache/x.npy", x);
  hx::save_npy("cache/y.npy", y);
  const hx::DistillOptions options{.b = {16}, .steps = 50, .batch = 32, .run = {.overwrite = true}};
  hx::require(hx::distill<B, float>("cache", "out", options, hx::DistillCallbacks{}, ranks),
              "distill stopped");
  const hx::Record result = hx::read_distilled("out").at(0).result;
  hx::require(hx::number_of(result["expert"]["median"]) < 0.5, "distill does not learn");

  const hx::Cache cache(x, y);
  const hx::Linear<B, float> student({8, 8}, rng);
  const hx::Errors errors =
      hx::fit(student, cache, {.steps = 100, .batch = 32, .lr = 0.1, .seed = 1}, {}, {}, ranks);
  hx::require(errors.median < 0.5, "fit does not learn");
  hx::BatchStream<B, float> stream(cache, {.batch = 32, .seed = 1});
  hx::require(stream.next().x.shape() == hx::Shape{32, 8}, "a batch has another shape");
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

#ifdef HYPEREXPERT_WITH_MPI
  const hx::MpiSession mpi;
  hx::broadcast_parameters(mpi.world(), expert);
  hx::all_reduce_gradients(mpi.world(), expert);
  distill(rng, mpi.world());
#else
  distill(rng, {});
#endif
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
