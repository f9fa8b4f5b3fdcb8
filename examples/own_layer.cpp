// One's own op and layer: a squared ReLU, in an MLP that learns its input's squares.

#include <hyperexpert/expert.hpp>
#include <iostream>

namespace hx = hyperexpert;
using B = hx::EigenCpu;
using Value = hx::Variable<B, float>;

/// y = max(x, 0)². An op computes its result, and records how its gradient flows back.
Value relu_squared(hx::Recorder<B>& tape, const Value& x) {
  const Value y = hx::output<float>(tape, x.shape(), x);
  const float* in = x.data();
  float* out = y.mutable_data();
  hx::for_each_element<B>(x.size(), [=](hx::Index i) { out[i] = in[i] > 0 ? in[i] * in[i] : 0; });
  tape.record("relu_squared", y, [=](const float* dy) {
    const hx::Sink<float> dx = x.grad_sink();
    hx::for_each_element<B>(x.size(),
                            [=](hx::Index i) { dx.put(i, in[i] > 0 ? 2 * in[i] * dy[i] : 0); });
  });
  return y;
}

/// A layer names its members and writes a forward. hx::Layer adds the taped and untaped calls.
struct Mlp : hx::Layer<Mlp, B, float> {
  static constexpr std::size_t tape_nodes = 3;
  hx::Linear<B, float> up;
  hx::Linear<B, float> down;

  explicit Mlp(hx::Rng& rng) : up({8, 64}, rng), down({64, 8}, rng) {}
  Value forward(hx::Recorder<B>& tape, const Value& x) const {
    return down(tape, relu_squared(tape, up(tape, x)));
  }
  void visit(auto&& member) const {
    member("up", up);
    member("down", down);
  }
};

int main() try {
  hx::Rng rng(1);
  const Mlp mlp(rng);
  hx::AdamW optimizer(mlp, {.lr = 1e-2});
  hx::Tape<B, Mlp::tape_nodes + 1> tape;
  for (int step = 0; step <= 300; ++step) {
    const auto x = hx::randn<B, float>({128, 8}, rng);
    tape.clear();
    optimizer.zero_grad();
    const Value loss = hx::rel_mse(tape, mlp(tape, x), hx::multiply(tape, x, x));
    tape.backward(loss);
    optimizer.step();
    if (step % 50 == 0) std::cout << step << ": " << loss.item() << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
