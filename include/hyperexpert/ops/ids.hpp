#pragma once

// Checks and sorts integer ids, for the ops that index by them.

#include <cstdint>
#include <string>

#include "hyperexpert/autodiff/recorder.hpp"
#include "hyperexpert/core/kernels/primitives.hpp"

namespace hyperexpert {

/// The target that cross_entropy leaves out, as in PyTorch.
inline constexpr std::int32_t ignore_index = -100;

namespace detail {

struct CheckIds {
  const std::int32_t* ids;
  Index size;
  bool may_be_ignored;
  Fault* fault;
  Fault outside;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index /*row*/) const {
    // The largest size − i marks the first bad id.
    const double mark = team.max(size, [&](Index i) {
      const bool good =
          (ids[i] >= 0 && ids[i] < outside.limit) || (may_be_ignored && ids[i] == ignore_index);
      return good ? 0.0 : static_cast<double>(size - i);
    });
    if (mark <= 0) return;
    team.once([&] {
      const Index position = size - static_cast<Index>(mark);
      fault->raise({outside.describe, outside.op, position, ids[position], outside.limit});
    });
  }
};

inline std::string describe_bad_id(const Fault& fault) {
  return concat(fault.op, " ", fault.value, " at position ", fault.position, " is outside [0, ",
                fault.limit, ")");
}

/// On a GPU the error comes later, so kernels must still survive a bad id.
template <class B>
void check_ids(const char* what, const Variable<B, std::int32_t>& ids, Index limit,
               bool may_be_ignored) {
  for_each_row<B>(1, ids.size(),
                  CheckIds{ids.data(),
                           ids.size(),
                           may_be_ignored,
                           B::fault(),
                           {.describe = describe_bad_id, .op = what, .limit = limit}});
  B::check_fault();
}

/// The result is in the returned op's `order` and `starts`.
template <class B>
SortByKey sort_ids(Recorder<B>& tape, const Variable<B, std::int32_t>& ids, Index count) {
  const SortByKey sort{ids.size(), count, ids.data(), workspace<Index>(tape, ids.size()),
                       workspace<Index>(tape, count + 1)};
  run<B>(sort);
  return sort;
}

struct CountUp {
  std::int32_t* out;
  Index first;
  HX_KERNEL void operator()(Index i) const { out[i] = static_cast<std::int32_t>(first + i); }
};

/// first, first + 1, …
template <class B>
Variable<B, std::int32_t> positions(Recorder<B>& tape, Index first, Index count) {
  const auto ids = output<std::int32_t>(tape, {count});
  for_each_element<B>(count, CountUp{ids.mutable_data(), first});
  return ids;
}

}  // namespace detail
}  // namespace hyperexpert
