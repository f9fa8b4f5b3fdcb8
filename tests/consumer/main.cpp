// Trains a layer, and fails unless it learns.

#include <hyperexpert/expert.hpp>
#include <iostream>

#ifdef WITH_IO
#include <hyperexpert/io.hpp>
#endif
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

int main() try {
  hx::Rng rng(1);
  const hx::Linear<B, float> layer({4, 4}, rng);
  hx::SGD optimizer(layer, {.lr = 1});
  hx::Tape<B, 2> tape;
  const auto x = hx::randn<B, float>({64, 4}, rng);
  float error = 1;
  for (int step = 0; step < 30; ++step) {
    tape.clear();
    optimizer.zero_grad();
    const auto loss = hx::rel_mse(tape, layer(tape, x), x);
    tape.backward(loss);
    optimizer.step();
    error = loss.item();
  }
#ifdef WITH_IO
  hx::save("layer.safetensors", layer);
#endif
#ifdef HYPEREXPERT_WITH_MPI
  const hx::MpiSession mpi;
  std::cout << mpi.world().size() << " MPI rank, ";
#endif
  std::cout << "relMSE " << error << '\n';
  return error < 1e-4 ? 0 : 1;
} catch (const hx::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
