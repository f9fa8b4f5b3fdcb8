#pragma once

// Several examples can share a row of tokens. Each token's position in its own example says so.

#include <cstdint>
#include <string>

#include "hyperexpert/autodiff/recorder.hpp"

namespace hyperexpert {

/// [..., time]: 0 where an example starts, and then counting up. With no value, a row is one
/// example.
template <class B>
using Positions = Variable<B, std::int32_t>;

namespace detail {

struct CheckPositions {
  const std::int32_t* positions;
  Index time;
  Fault* fault;
  Fault out_of_order;

  HX_KERNEL bool in_order(Index i) const {
    if (i % time == 0) return positions[i] >= 0;
    return positions[i] == 0 || positions[i] == Index{positions[i - 1]} + 1;
  }

  template <class Team>
  HX_KERNEL void operator()(Team team, Index /*row*/) const {
    // The largest size − i marks the first bad one.
    const Index size = out_of_order.limit;
    const double mark =
        team.max(size, [&](Index i) { return in_order(i) ? 0.0 : static_cast<double>(size - i); });
    if (mark <= 0) return;
    team.once([&] {
      const Index token = size - static_cast<Index>(mark);
      fault->raise({out_of_order.describe, out_of_order.op, token, positions[token], size});
    });
  }
};

inline std::string describe_bad_position(const Fault& fault) {
  return concat(fault.op, ": token ", fault.position, " has the position ", fault.value,
                ", but positions start each example at 0, and count up by one");
}

/// The positions of x[..., time, width], checked, or null if there are none.
template <class B>
const std::int32_t* positions_for(const char* op, Recorder<B>& tape, const Shape& x,
                                  const Positions<B>& positions) {
  if (!positions.has_value()) return nullptr;
  require(tape.use(positions).shape().appended(x.width()) == x, op, ": the input has shape ", x,
          " and the positions ", positions.shape(),
          ", but they must be [..., time, width] and [..., time]");
  const Fault out_of_order{.describe = describe_bad_position, .op = op, .limit = positions.size()};
  for_each_row<B>(1, positions.size(),
                  CheckPositions{positions.data(), x[-2], B::fault(), out_of_order});
  B::check_fault();
  return positions.data();
}

}  // namespace detail
}  // namespace hyperexpert
