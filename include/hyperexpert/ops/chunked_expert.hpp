#pragma once

// The low-rank expert y = V gelu(U x), where a chunk's tokens share U [r, d] and V [d, r].
//
//   forward    a = U x,  h = gelu(a),  y = V h
//   backward   da = (Vᵀ dy) gelu'(a),  dx = Uᵀ da
//              dV = Σ dy hᵀ,  dU = Σ da xᵀ         over the chunk's tokens

#include "hyperexpert/ops/activation.hpp"
#include "hyperexpert/ops/chunks.hpp"
#include "hyperexpert/ops/scale.hpp"

namespace hyperexpert::detail {

/// Each token's U, or Vᵀ: entry [j, i] is at j · rank_stride + i · width_stride.
template <class T>
struct ChunkMatrices {
  const T* fresh;  // [chunks, r·d]
  const T* held;   // [r·d], of the chunk that an earlier call began
  const Index* owner;
  Index r;
  Index d;
  Index rank_stride;
  Index width_stride;

  HX_KERNEL const T* of(Index token) const {
    return owner[token] < 0 ? held : fresh + owner[token] * r * d;
  }
};

/// out[token] = M in[token]
template <class T>
struct ToRank {
  ChunkMatrices<T> m;
  const T* in;   // [tokens, d]
  Wide<T>* out;  // [tokens, r]

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const T* weights = m.of(row / m.r) + row % m.r * m.rank_stride;
    const T* values = in + row / m.r * m.d;
    const Wide<T> sum = team.sum(
        m.d, [&](Index i) { return widen(weights[i * m.width_stride]) * widen(values[i]); });
    team.once([&] { out[row] = sum; });
  }
};

/// out[token] = Mᵀ in[token] + addend[token]
template <class T>
struct FromRank {
  ChunkMatrices<T> m;
  const Wide<T>* in;  // [tokens, r]
  const T* addend;    // optional
  Sink<T> out;        // [tokens, d]

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const T* weights = m.of(token);
    team.column_sums(
        m.r, m.d,
        [&](Index j, Index i) {
          return in[token * m.r + j] * widen(weights[j * m.rank_stride + i * m.width_stride]);
        },
        [&](Index i, Wide<T> sum) {
          const Index at = token * m.d + i;
          out.put(at, addend != nullptr ? sum + widen(addend[at]) : sum);
        });
  }
};

/// dM[chunk] = Σ narrow[token] wide[token]ᵀ
template <class T>
struct ChunkMatrixGradient {
  ChunkMatrices<T> m;
  const Chunk* list;
  const Wide<T>* narrow;  // [tokens, r]
  const T* wide;          // [tokens, d]
  Sink<T> out;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index k = row / m.r;
    const Index j = row % m.r;
    const Index first = list[k].first;
    team.column_sums(
        list[k].end - first, m.d,
        [&](Index t, Index i) {
          return narrow[(first + t) * m.r + j] * widen(wide[(first + t) * m.d + i]);
        },
        [&](Index i, Wide<T> sum) {
          out.put(k * m.r * m.d + j * m.rank_stride + i * m.width_stride, sum);
        });
  }
};

/// y = base + V gelu(U x), for x and base [..., d], and u and v [chunks, r·d]. While decoding,
/// `held` [2, r·d] has U and V from the call before, and gets the last chunk's.
template <class B, class T>
Variable<B, T> chunked_expert(Recorder<B>& tape, const Variable<B, T>& x, const Chunks& chunks,
                              const Variable<B, T>& u, const Variable<B, T>& v,
                              const Variable<B, T>& base, T* held) {
  using A = Wide<T>;
  const Index tokens = x.shape().rows();
  const Index d = x.shape().width();
  const Index rd = u.shape().width();
  const Index r = rd / d;
  T* held_v = held != nullptr ? held + rd : nullptr;
  const ChunkMatrices<T> down{u.data(), held, chunks.owner, r, d, d, 1};
  const ChunkMatrices<T> up{v.data(), held_v, chunks.owner, r, d, 1, r};

  const auto y = output<T>(tape, x.shape(), x, u, v, base);
  A* a = workspace<A>(tape, tokens * r);
  A* h = workspace<A>(tape, tokens * r);
  for_each_row<B>(tokens * r, d, ToRank<T>{down, x.data(), a});
  for_each_run<B>(tokens * r, Activate<TanhGelu, A>{h, a});
  for_each_row<B>(tokens, rd, FromRank<T>{up, h, base.data(), {y.mutable_data()}});
  if (held != nullptr && chunks.count > 0) {
    B::copy(held, u.data() + u.size() - rd, bytes_of<T>(rd));
    B::copy(held_v, v.data() + v.size() - rd, bytes_of<T>(rd));
  }

  tape.record("chunked_expert", y, [=, &tape](const T* dy) {
    pass_gradient(base, dy);
    A* dh = workspace<A>(tape, tokens * r);
    A* da = workspace<A>(tape, tokens * r);
    for_each_row<B>(tokens * r, d, ToRank<T>{up, dy, dh});
    for_each_run<B>(tokens * r, ActivateBackward<TanhGelu, A>{{da}, dh, a});
    if (const auto dx = x.grad_sink())
      for_each_row<B>(tokens, rd, FromRank<T>{down, da, nullptr, dx});
    for (const ChunkMatrixGradient<T>& gradient :
         {ChunkMatrixGradient<T>{down, chunks.list, da, x.data(), u.grad_sink()},
          ChunkMatrixGradient<T>{up, chunks.list, h, dy, v.grad_sink()}}) {
      if (gradient.out)
        for_each_row<B>(chunks.count * r, d * tokens / (chunks.count + 1), gradient);
    }
  });
  return y;
}

}  // namespace hyperexpert::detail
