#pragma once

// A token's k largest of c codes, for a k in the thousands. Nothing is sorted: the k-th largest is
// found a bit at a time on a CPU, and a byte at a time on a GPU, so the time is linear in c.

#include <cstdint>
#include <type_traits>

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/core/kernels/primitives.hpp"
#include "hyperexpert/core/kernels/sparse_products.hpp"

namespace hyperexpert {
namespace detail {

/// What parts a token's chosen codes from the others.
template <class T>
struct Cut {
  using Key = std::conditional_t<std::same_as<T, double>, std::uint64_t, std::uint32_t>;
  static constexpr Key top_bit = Key{1} << (8 * sizeof(Key) - 1);
  static constexpr Key least_bit =
      std::same_as<T, bfloat16> ? 1U << 16 : 1U;  // that a key can have

  Key key;            // the codes above it are chosen,
  std::int32_t last;  // and those equal to it, up to this one

  /// Orders as the values do, with −0 equal to 0. A NaN is the largest, so that it shows.
  HX_KERNEL static Key key_of(T value) {
    const auto bits = bit_cast<Key>(widen(value));
    const Key size = bits & ~top_bit;
    const Key is_nan = Key{0} - Key{size > bit_cast<Key>(Wide<T>{infinity<Wide<T>>})};
    const Key sign = Key{0} - Key{bits >= top_bit};
    return ((top_bit + ((size ^ sign) - sign)) | is_nan) & ~(least_bit - 1);
  }

  HX_KERNEL bool keeps(T value, Index code) const {
    const Key own = key_of(value);
    const int tied = int{own == key} & int{static_cast<std::int32_t>(code) <= last};
    return (int{own > key} | tied) != 0;
  }
};

template <class T>
struct FindCut {
  using Key = typename Cut<T>::Key;

  Index c;
  Index k;
  const T* z;
  Cut<T>* cuts;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    Cut<T> cut{};
    if constexpr (requires { typename Team::RankedByte; }) {
      cut = by_bytes(team, z + token * c);
    } else {
      cut = by_bits(team, z + token * c);
    }
    team.once([&] { cuts[token] = cut; });
  }

  /// A radix selection, with a pass for each byte of the key, and on a tie for each of the code.
  template <class Team>
  HX_KERNEL Cut<T> by_bytes(Team team, const T* row) const {
    Cut<T> cut{0, INT32_MAX};
    Index wanted = k;  // among the codes that agree with the cut so far
    Key known = 0;
    for (int shift = 8 * int{sizeof(Key)} - 8; known < ~(Cut<T>::least_bit - 1); shift -= 8) {
      const auto found = team.ranked_byte(c, wanted, [&](Index code) {
        const Key key = Cut<T>::key_of(row[code]);
        return (key & known) == cut.key ? static_cast<int>(key >> shift & 255) : -1;
      });
      cut.key |= static_cast<Key>(found.byte) << shift;
      known |= Key{255} << shift;
      wanted -= found.above;
      if (found.equal == wanted) return cut;
    }
    // Of a tie, the lowest codes win.
    Index last = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      if ((c - 1) >> shift == 0) continue;
      const auto found = team.ranked_byte(c, wanted, [&](Index code) {
        const bool agrees = Cut<T>::key_of(row[code]) == cut.key && (code ^ last) >> shift < 256;
        return agrees ? 255 - static_cast<int>(code >> shift & 255) : -1;
      });
      last |= Index{255 - found.byte} << shift;
      wanted -= found.above;
    }
    return {cut.key, static_cast<std::int32_t>(last)};
  }

  /// Bisection, whose passes a CPU vectorises.
  template <class Team>
  HX_KERNEL Cut<T> by_bits(Team team, const T* row) const {
    const auto kept = [&](Cut<T> cut) {
      return team.sum(c, [&](Index code) { return int{cut.keeps(row[code], code)}; });
    };
    // The largest key that keeps at least k, a bit at a time.
    Cut<T> cut{0, INT32_MAX};
    Index count = c;
    for (Key bit = Cut<T>::top_bit; bit >= Cut<T>::least_bit && count > k; bit /= 2) {
      const Key trial = cut.key | bit;
      const Index above =
          team.sum(c, [&](Index code) { return int{Cut<T>::key_of(row[code]) >= trial}; });
      if (above < k) continue;
      cut.key = trial;
      count = above;
    }
    // Of a tie, the lowest codes win.
    auto high = static_cast<std::int32_t>(c - 1);
    for (std::int32_t low = 0; count > k && low < high;) {
      const std::int32_t middle = low + (high - low) / 2;
      if (kept({cut.key, middle}) < k) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return {cut.key, high};
  }
};

template <class B, class T>
const Cut<T>* find_cuts(Recorder<B>& tape, const Variable<B, T>& z, Index k) {
  const Index c = z.shape().width();
  auto* cuts = workspace<Cut<T>>(tape, z.shape().rows());
  for_each_row<B>(z.shape().rows(), 16 * c, FindCut<T>{c, k, z.data(), cuts});
  return cuts;
}

/// out = in where z's code is chosen, and otherwise 0.
template <class T>
struct KeepChosen {
  Index c;
  const Cut<T>* cuts;
  const T* z;
  const T* in;
  Sink<T> out;

  HX_KERNEL void operator()(Index token, Index code) const {
    const Index i = token * c + code;
    out.put(i, select(cuts[token].keeps(z[i], code), widen(in[i]), Wide<T>{0}));
  }
};

/// Lists each token's chosen codes. Lanes take a stretch of the codes each, and count first.
template <class T>
struct ListChosen {
  static constexpr Index stretches = 31;

  Index c;
  Index k;
  const Cut<T>* cuts;
  const T* z;
  Index* counts;        // [tokens, stretches]
  std::int32_t* codes;  // [tokens, k]

  template <class Team>
  HX_KERNEL void operator()(Team team, Index token) const {
    const Cut<T> cut = cuts[token];
    const T* row = z + token * c;
    Index* count = counts + token * stretches;
    const auto start = [&](Index stretch) { return c * stretch / stretches; };
    team.for_each(stretches, [&](Index stretch) {
      Index found = 0;
      for (Index code = start(stretch); code < start(stretch + 1); ++code)
        found += Index{cut.keeps(row[code], code)};
      count[stretch] = found;
    });
    team.for_each(stretches, [&](Index stretch) {
      std::int32_t* next = codes + token * k;
      for (Index before = 0; before < stretch; ++before) next += count[before];
      // With no branch to mispredict: a code that is not chosen is overwritten by the next.
      const std::int32_t* end = next + count[stretch];
      for (Index code = start(stretch); next < end; ++code) {
        *next = static_cast<std::int32_t>(code);
        next += Index{cut.keeps(row[code], code)};
      }
    });
  }
};

/// Turns the choices' order by code into each place's token, in place, and each choice's place.
struct PlaceChoices {
  Index k;
  Index* order;
  Index* place_of;

  HX_KERNEL void operator()(Index place) const {
    place_of[order[place]] = place;
    order[place] /= k;
  }
};

/// The k largest of z[..., c], for products with weights [r, c, d].
template <class B, class T>
ChosenCodes choose_codes(Recorder<B>& tape, const Variable<B, T>& z, Index k, Index r, Index d) {
  const Index tokens = z.shape().rows();
  const Index c = z.shape().width();
  auto* codes = workspace<std::int32_t>(tape, tokens * k);
  auto* place_of = workspace<Index>(tape, tokens * k);
  const SortByKey sort{tokens * k, c, codes, workspace<Index>(tape, tokens * k),
                       workspace<Index>(tape, c + 1)};
  const Cut<T>* cuts = find_cuts(tape, z, k);
  auto* counts = workspace<Index>(tape, tokens * ListChosen<T>::stretches);
  for_each_row<B>(tokens, c, ListChosen<T>{c, k, cuts, z.data(), counts, codes});
  run<B>(sort);
  for_each_element<B>(sort.size, PlaceChoices{k, sort.order, place_of});
  return {tokens, k, r, c, d, codes, place_of, sort.starts, sort.order};
}

}  // namespace detail

/// z[..., c] with all but each row's k largest values set to zero. The lowest index wins a tie, and
/// a NaN counts as the largest.
template <class B, Operand X>
auto keep_top_k(Recorder<B>& tape, const X& input, Index k) {
  using T = ScalarOf<X>;
  const auto z = tape.use(input);
  require(z.shape().rank() > 0 && k >= 1 && k <= z.shape().width(), "keep_top_k: k is ", k,
          ", but must be from 1 to the last dimension of the shape ", z.shape());
  const auto y = output<T>(tape, z.shape(), z);
  const auto* cuts = detail::find_cuts(tape, z, k);
  const auto keep = [=](const T* in, Sink<T> out) {
    const Index c = z.shape().width();
    for_each_cell<B>(z.shape().rows(), c, detail::KeepChosen<T>{c, cuts, z.data(), in, out});
  };
  keep(z.data(), {y.mutable_data()});
  tape.record("keep_top_k", y, [=](const T* dy) { keep(dy, z.grad_sink()); });
  return y;
}

}  // namespace hyperexpert
