#pragma once

// Rotary position embeddings (Su and others, arXiv 2104.09864), in the layout of transformers:
// channel i of a head pairs with channel i + head_dim / 2.

#include <cmath>
#include <vector>

#include "hyperexpert/ops/positions.hpp"

namespace hyperexpert {

struct RopeOptions {
  Index head_dim = 0;
  double theta = 10000;               // pair i turns by theta^(−2i / head_dim) a position
  Index first_position = 0;           // of x's first token
  std::vector<double> frequencies{};  // [head_dim / 2], radians a position, in place of theta's
  double amplitude = 1;               // of the result
};

namespace detail {

/// [time, head_dim]: a position's cosines, and then its sines.
template <class A>
struct Turns {
  Index time;
  Index pairs;
  A* table;
};

template <class A>
struct FillTurns {
  Turns<A> turns;
  Index first_position;
  const std::int32_t* positions;  // optional, in place of t
  const A* frequencies;
  double amplitude;

  HX_KERNEL void operator()(Index t, Index i) const {
    const Index position = first_position + (positions != nullptr ? positions[t] : t);
    const double angle = static_cast<A>(position) * frequencies[i];
    turns.table[2 * t * turns.pairs + i] = static_cast<A>(amplitude * ::cos(angle));
    turns.table[(2 * t + 1) * turns.pairs + i] = static_cast<A>(amplitude * ::sin(angle));
  }
};

/// For x[..., time, width], at its positions or, with none, at those from `skipped` on.
template <class A, class B>
Turns<A> rope_turns(Recorder<B>& tape, const RopeOptions& options, const Shape& x,
                    const Positions<B>& positions, Index skipped = 0) {
  const Index pairs = options.head_dim / 2;
  require(pairs > 0 && options.head_dim % 2 == 0,
          "rope: head_dim must be even and above 0, but is ", options.head_dim);
  require(options.theta > 0, "rope: theta must be above 0, but is ", options.theta);
  require(options.frequencies.empty() || std::ssize(options.frequencies) == pairs,
          "rope: there are ", options.frequencies.size(), " frequencies, but a head has ", pairs,
          " pairs");
  const std::span<A> listed = host_workspace<A>(tape, pairs);
  for (std::size_t i = 0; i < listed.size(); ++i) {
    const double depth = static_cast<double>(i) / static_cast<double>(pairs);
    listed[i] = static_cast<A>(options.frequencies.empty() ? std::pow(options.theta, -depth)
                                                           : options.frequencies[i]);
  }
  A* frequencies = workspace<A>(tape, pairs);
  B::upload(frequencies, listed.data(), listed.size_bytes());
  const std::int32_t* own = positions_for("rope", tape, x, positions);
  const Index time = own != nullptr ? x.rows() : x[-2];
  const Index first = options.first_position + (own != nullptr ? 0 : skipped);
  const Turns<A> turns{time, pairs, workspace<A>(tape, 2 * time * pairs)};
  for_each_cell<B>(time, pairs, FillTurns<A>{turns, first, own, frequencies, options.amplitude});
  return turns;
}

/// One token's heads. The gradient is the same turn, backwards.
template <class T>
struct Rotate {
  Turns<Wide<T>> turns;
  Index heads;
  Wide<T> direction;
  const T* in;
  Sink<T> out;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const Index pairs = turns.pairs;
    const Wide<T>* cosines = turns.table + token % turns.time * 2 * pairs;
    for (Index head = token * heads; head < (token + 1) * heads; ++head) {
      const Index first = head * 2 * pairs;
      team.for_each(pairs, [&](Index i) {
        const Wide<T> a = widen(in[first + i]);
        const Wide<T> b = widen(in[first + pairs + i]);
        const Wide<T> sine = direction * cosines[pairs + i];
        out.put(first + i, a * cosines[i] - b * sine);
        out.put(first + pairs + i, b * cosines[i] + a * sine);
      });
    }
  }
};

template <class B, class T>
Variable<B, T> rotate(Recorder<B>& tape, const Variable<B, T>& x, const Turns<Wide<T>>& turns) {
  const Index tokens = x.shape().rows();
  const Index width = x.shape().width();
  require(width % (2 * turns.pairs) == 0, "rope: the input has shape ", x.shape(),
          ", whose width is no multiple of head_dim, ", 2 * turns.pairs);
  const Index heads = width / (2 * turns.pairs);
  const auto y = output<T>(tape, x.shape(), x);
  for_each_row<B>(tokens, width, Rotate<T>{turns, heads, 1, x.data(), {y.mutable_data()}});
  tape.record("rope", y, [=](const T* dy) {
    for_each_row<B>(tokens, width, Rotate<T>{turns, heads, -1, dy, x.grad_sink()});
  });
  return y;
}

}  // namespace detail

/// Turns each pair of channels in each head of x[..., time, heads · head_dim] by its frequency
/// times the token's position.
template <class B, Operand X>
auto rope(Recorder<B>& tape, const X& input, const RopeOptions& options,
          const Positions<B>& positions = {}) {
  const auto x = tape.use(input);
  require(x.shape().rank() >= 2, "rope: the input has shape ", x.shape(),
          ", but must be [..., time, heads · head_dim]");
  return detail::rotate(tape, x,
                        detail::rope_turns<Wide<ScalarOf<X>>>(tape, options, x.shape(), positions));
}

}  // namespace hyperexpert
