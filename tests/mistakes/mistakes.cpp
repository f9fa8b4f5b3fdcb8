// Compiles as it is. Each macro brings in one mistake, whose first error must be in plain words.

#include <hyperexpert/expert.hpp>

namespace hx = hyperexpert;
using B = hx::EigenCpu;
using Expert = hx::GemmaHyperExpert<B, float>;

struct OtherBackend : hx::EigenCpu {};

void use(const Expert& expert, hx::Tape<B, Expert::tape_nodes + 1>& tape,
         const hx::Tensor<B, float>& x) {
#if defined(INTEGER_LAYER)
  hx::Rng rng;
  hx::GemmaHyperExpert<B, int> wrong({.d = 4, .c = 4, .r = 1, .b = 4}, rng);
#elif defined(SWAPPED_ARGUMENTS)
  hx::Tensor<float, B> wrong;
#elif defined(DOUBLE_INPUT)
  expert(tape, hx::Tensor<B, double>());
#elif defined(DOUBLE_TARGET)
  hx::rel_mse(tape, x, hx::Tensor<B, double>());
#elif defined(FOREIGN_INPUT)
  expert(tape, hx::Tensor<OtherBackend, float>());
#elif defined(FOREIGN_INFERENCE)
  expert(hx::Tensor<OtherBackend, float>());
#elif defined(FOREIGN_TAPE)
  hx::Tape<OtherBackend, 100> wrong;
  expert(wrong, x);
#elif defined(SMALL_TAPE)
  hx::Tape<B, 2> wrong;
  expert(wrong, x);
#else
  hx::rel_mse(tape, expert(tape, x), x);
#endif
}
