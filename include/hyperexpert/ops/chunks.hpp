#pragma once

// Cuts sequences into chunks, and gives each chunk a summary that sees no later token than its
// first: the mean of that token and of those since the first token of the chunk before.
//
//   token      0 1 2 3 4 5 6 7 8 9
//   chunk      a a a a b b b b c c
//   summary    a b b b b c c c c
//
// So a token is in one summary at most, and a chunk of one token is its own summary.

#include <algorithm>
#include <cstdint>
#include <span>

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert::detail {

/// The rows first … end − 1. The summary is of the rows summary_first … first, and of `carried`
/// more from earlier calls.
struct Chunk {
  Index first = 0;
  Index end = 0;
  Index summary_first = 0;
  Index carried = 0;

  HX_KERNEL Index summary_size() const { return carried + first - summary_first + 1; }
};

/// Where a sequence stands between two calls.
struct ChunkPlace {
  Index waiting = 0;  // tokens since the last chunk's first
  bool open = false;  // whether that chunk takes another token
};

/// The chunks that start in one call's rows. The pointers are on the back end.
struct Chunks {
  Index count;
  const Chunk* list;
  const Index* owner;  // [rows]: each row's chunk, or −1 for that of an earlier call
  Chunk next;          // the summary, so far, of the chunk after the last row
};

template <class B, class X>
const X* uploaded(Recorder<B>& tape, std::span<X> values) {
  X* copy = workspace<X>(tape, std::ssize(values));
  B::upload(copy, values.data(), values.size_bytes());
  return copy;
}

/// For sequences of `time` rows each. A chunk ends after `longest` tokens, or with one whose id is
/// among the ascending `boundaries`. The first sequence goes on from `place`, and the last one
/// leaves its own there.
template <class B>
Chunks cut_chunks(Recorder<B>& tape, Index rows, Index time, Index longest,
                  std::span<const std::int32_t> boundaries, const std::int32_t* ids,
                  ChunkPlace& place) {
  Chunk* list = host_workspace<Chunk>(tape, rows).data();
  const std::span<Index> owner = host_workspace<Index>(tape, rows);
  const auto starting_at = [&](Index row) {
    const Index here = std::min(place.waiting, row);
    return Chunk{row, row, row - here, place.waiting - here};
  };
  Index count = 0;
  for (Index row = 0; row < rows; ++row) {
    if (row > 0 && row % time == 0) place = {};
    if (!place.open) list[count++] = starting_at(row);
    place.waiting = place.open ? place.waiting + 1 : 0;
    place.open =
        place.waiting + 1 < longest &&
        (boundaries.empty() || !std::binary_search(boundaries.begin(), boundaries.end(), ids[row]));
    owner[static_cast<std::size_t>(row)] = count - 1;
    if (count > 0) list[count - 1].end = row + 1;
  }
  return {count, uploaded(tape, std::span(list, list + count)), uploaded(tape, owner),
          starting_at(rows)};
}

template <class T>
struct SummaryRows {
  const T* x;
  const Wide<T>* carried;  // [width]: the sum of the rows from earlier calls
  Index width;

  /// Of the chunk's summary, up to before the row `end`.
  HX_KERNEL Wide<T> sum(const Chunk& chunk, Index end, Index i) const {
    Wide<T> total = chunk.carried > 0 ? carried[i] : Wide<T>{0};
    for (Index row = chunk.summary_first; row < end; ++row) total += widen(x[row * width + i]);
    return total;
  }
};

template <class T>
struct Summarize {
  SummaryRows<T> rows;
  const Chunk* list;
  T* out;

  HX_KERNEL void operator()(Index k, Index i) const {
    const Wide<T> sum = rows.sum(list[k], list[k].first + 1, i);
    out[k * rows.width + i] = static_cast<T>(sum / static_cast<Wide<T>>(list[k].summary_size()));
  }
};

template <class T>
struct CarrySummary {
  SummaryRows<T> rows;
  Chunk next;
  Wide<T>* out;

  HX_KERNEL void operator()(Index i) const { out[i] = rows.sum(next, next.first, i); }
};

template <class T>
struct SummarizeBackward {
  Sink<T> dx;
  const T* dy;
  Chunks chunks;
  Index width;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const Index own = chunks.owner[row];
    const Index k = own >= 0 && chunks.list[own].first == row ? own : own + 1;
    if (k == chunks.count || row < chunks.list[k].summary_first) {
      team.for_each(width, [&](Index i) { dx.put(row * width + i, 0); });
      return;
    }
    const auto size = static_cast<Wide<T>>(chunks.list[k].summary_size());
    team.for_each(width,
                  [&](Index i) { dx.put(row * width + i, widen(dy[k * width + i]) / size); });
  }
};

/// The summaries [chunks, d] of x[..., d]. While decoding, `carried` [d] is read and brought up to
/// date.
template <class B, class T>
Variable<B, T> summarize(Recorder<B>& tape, const Variable<B, T>& x, const Chunks& chunks,
                         Wide<T>* carried) {
  const Index width = x.shape().width();
  const SummaryRows<T> rows{x.data(), carried, width};
  const auto y = output<T>(tape, {chunks.count, width}, x);
  for_each_cell<B>(chunks.count, width, Summarize<T>{rows, chunks.list, y.mutable_data()});
  if (carried != nullptr) for_each_element<B>(width, CarrySummary<T>{rows, chunks.next, carried});

  tape.record("summarize", y, [=](const T* dy) {
    for_each_row<B>(x.shape().rows(), width,
                    SummarizeBackward<T>{x.grad_sink(), dy, chunks, width});
  });
  return y;
}

}  // namespace hyperexpert::detail
