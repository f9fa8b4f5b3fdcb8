#pragma once

// Losses on the logits x weightᵀ of a language model's head, which never hold them all. Each chunk
// of rows gives its loss and its share of both gradients at once, as in Liger Kernel (Hsu and
// others, arXiv 2410.10989), so no product runs twice.

#include <algorithm>
#include <optional>

#include "hyperexpert/ops/ids.hpp"
#include "hyperexpert/ops/linear.hpp"
#include "hyperexpert/ops/soft_cap.hpp"
#include "hyperexpert/ops/softmax.hpp"

namespace hyperexpert {

struct HeadLossOptions {
  double cap = 0;  // the logits pass through soft_cap; 0 is none
  /// The logits held at a time, in whole rows: by default 2²⁵, or more on a GPU if the head trains.
  std::optional<Index> chunk{};
};

namespace detail {

template <class A>
struct RowLoss {
  A value;
  A counts;  // 1, or 0 for a row that the mean leaves out
};

/// term(team, row, logits, classes, with_slope) returns a row's loss. It first calls with_slope(f),
/// where f(i) is the loss's slope in logit i, and reads the logits no more after that.
template <class T, class Term>
struct HeadRows {
  using A = Wide<T>;

  Term term;
  Index classes;
  A cap;
  const A* logits;
  T* slopes;  // optional; it may be `logits`
  RowLoss<A>* losses;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    const A* own = logits + row * classes;
    const RowLoss<A> loss = term(team, row, own, classes, [&](const auto& slope) {
      if (slopes == nullptr) return;
      team.for_each(classes, [&](Index i) {
        slopes[row * classes + i] = static_cast<T>(slope(i) * capped_slope(own[i], cap));
      });
    });
    team.once([&] { losses[row] = loss; });
  }
};

template <class A>
struct MeanRowLoss {
  const RowLoss<A>* losses;
  Index rows;
  A* share;  // 1 / the number of rows that count
  A* mean;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index /*row*/) const {
    const double count = team.sum(rows, [&](Index row) -> double { return losses[row].counts; });
    const double total = team.sum(rows, [&](Index row) -> double { return losses[row].value; });
    team.once([&] {
      *share = static_cast<A>(count > 0 ? 1 / count : 0);
      *mean = static_cast<A>(count > 0 ? total / count : 0);
    });
  }
};

template <class T>
struct SavedGradient {
  Sink<T> out;
  const Wide<T>* sums;
  const Wide<T>* d_loss;
  const Wide<T>* share;
  HX_KERNEL void operator()(Index i) const { out.put(i, *d_loss * *share * sums[i]); }
};

/// The rows of x whose logits are computed.
struct HeadChoice {
  Index count = 0;
  const Index* rows = nullptr;    // [count]; null if they are all
  const Index* places = nullptr;  // of each of x's rows among them, or −1
};

/// out[row] = in[rows[row]], or zeros for a negative one.
template <class T>
struct ChooseRows {
  T* out;
  const T* in;
  const Index* rows;
  Index width;

  HX_KERNEL void operator()(Index row, Index i) const {
    out[row * width + i] = static_cast<T>(rows[row] < 0 ? 0 : widen(in[rows[row] * width + i]));
  }
};

/// The same in new memory. With no list of rows, it is `in`.
template <class B, class T>
const T* choose_rows(Recorder<B>& tape, const T* in, const Index* rows, Index count, Index width) {
  if (rows == nullptr) return in;
  T* out = workspace<T>(tape, count * width);
  for_each_cell<B>(count, width, ChooseRows<T>{out, in, rows, width});
  return out;
}

/// The rows whose targets count, and at least one. A GPU takes all rather than wait for the host.
/// `targets` becomes those of the chosen rows.
template <class B>
HeadChoice rows_that_count(Recorder<B>& tape, const std::int32_t*& targets, Index size) {
  if (!B::is_host || std::count(targets, targets + size, ignore_index) == 0) return {};
  auto* rows = workspace<Index>(tape, size);
  auto* places = workspace<Index>(tape, size);
  auto* chosen = workspace<std::int32_t>(tape, size);
  Index count = 0;
  for (Index row = 0; row < size; ++row) {
    const bool wanted = targets[row] != ignore_index || (count == 0 && row == size - 1);
    places[row] = wanted ? count : -1;
    if (!wanted) continue;
    rows[count] = row;
    chosen[count++] = targets[row];
  }
  targets = chosen;
  return {count, rows, places};
}

/// The capped logits of `rows` rows of x, in new scratch.
template <class B, class T>
Wide<T>* head_logits(Recorder<B>& tape, const T* x, Index rows, const Variable<B, T>& weight,
                     double cap) {
  using A = Wide<T>;
  const LinearProducts<T> products{rows, weight.shape()[1], weight.shape()[0], x, weight.weights()};
  A* logits = workspace<A>(tape, rows * products.out);
  multiply_matrices<B>(products.forward(logits));
  if (cap > 0)
    for_each_element<B>(rows * products.out, SoftCap<A>{logits, logits, static_cast<A>(cap)});
  return logits;
}

/// The most rows in a chunk. Each chunk reads and writes the head's whole gradient, and a GPU needs
/// about a thousand rows' multiply-adds to hide that. Up to d / 2 rows take less memory than it.
template <class B>
Index head_chunk(const HeadLossOptions& options, Index classes, Index d, bool trains_head) {
  const Index least = !B::is_host && trains_head && !options.chunk ? smaller(1024, d / 2) : 1;
  return std::max({options.chunk.value_or(Index{1} << 25) / classes, least, Index{1}});
}

/// The mean of a term over the chosen rows. term_of(first, rows) gives it for one chunk of them.
template <class B, class T, class TermOf>
Variable<B, Wide<T>> head_loss(Recorder<B>& tape, const char* op, const Variable<B, T>& x,
                               const Variable<B, T>& weight, const HeadLossOptions& options,
                               const TermOf& term_of, const HeadChoice& choice = {}) {
  using A = Wide<T>;
  const Index rows = choice.rows != nullptr ? choice.count : x.shape().rows();
  const Index d = x.shape().width();
  require(weight.shape().rank() == 2 && weight.size() > 0 && weight.shape().width() == d, op,
          ": the input has shape ", x.shape(), " and the weight ", weight.shape(),
          ", but they must be [..., d] and [classes, d]");
  require(rows > 0, op, ": the batch of shape ", x.shape(), " is empty");
  require_rate(op, "cap", options.cap);
  const Index classes = weight.shape()[0];
  const Index chunk =
      ceil_div(rows, ceil_div(rows, head_chunk<B>(options, classes, d, weight.needs_grad())));
  const A cap = options.cap > 0 ? static_cast<A>(options.cap) : infinity<A>;

  const auto loss = output<A>(tape, {}, x, weight);
  auto* losses = workspace<RowLoss<A>>(tape, rows);
  A* share = workspace<A>(tape, 1);
  A* dx = x.needs_grad() ? workspace<A>(tape, rows * d) : nullptr;
  A* dw = weight.needs_grad() ? workspace<A>(tape, weight.size()) : nullptr;
  const T* chosen = choose_rows(tape, x.data(), choice.rows, rows, d);
  for (Index first = 0; first < rows; first += chunk) {
    const Scope<B> scratch(tape);
    const Index count = smaller(chunk, rows - first);
    const T* part = chosen + first * d;
    A* logits = head_logits(tape, part, count, weight, options.cap);
    T* slopes = nullptr;
    if constexpr (std::same_as<T, A>) {
      if (loss.needs_grad()) slopes = logits;
    } else {
      if (loss.needs_grad()) slopes = workspace<T>(tape, count * classes);
    }
    const auto term = term_of(first, count);
    for_each_row<B>(count, classes,
                    HeadRows<T, std::remove_const_t<decltype(term)>>{term, classes, cap, logits,
                                                                     slopes, losses + first});
    if (dx != nullptr) {
      multiply_matrices<B>(Product<T, A>{count, d, classes, matrix<T>(slopes, classes),
                                         matrix(weight.weights(), d), dx + first * d, d});
    }
    if (dw != nullptr) {
      multiply_matrices<B>(Product<T, A>{classes, d, count, transposed<T>(slopes, classes),
                                         matrix(part, d), dw, d, first > 0 ? dw : nullptr});
    }
  }
  for_each_row<B>(1, rows, MeanRowLoss<A>{losses, rows, share, loss.mutable_data()});

  tape.record(op, loss, [=, &tape](const A* d_loss) {
    if (const auto sink = x.grad_sink()) {
      const A* spread = choose_rows<B, A>(tape, dx, choice.places, x.shape().rows(), d);
      for_each_element<B>(x.size(), SavedGradient<T>{sink, spread, d_loss, share});
    }
    if (const auto sink = weight.grad_sink())
      for_each_element<B>(weight.size(), SavedGradient<T>{sink, dw, d_loss, share});
  });
  return loss;
}

/// −log q[target], whose slope is q − one-hot.
struct CrossEntropyTerm {
  const std::int32_t* targets;

  template <class Team, class A, class WithSlope>
  HX_KERNEL RowLoss<A> operator()(Team team, Index row, const A* logits, Index classes,
                                  const WithSlope& with_slope) const {
    const std::int32_t target = targets[row];
    const bool counts = target >= 0 && target < classes;
    const A wanted = logits[counts ? target : 0];  // read before any lane can overwrite it
    const auto q = Softmax<A>::of(team, logits, classes);
    with_slope([&](Index i) {
      const A hot = select(static_cast<std::int32_t>(i) == target, A{1}, A{0});
      return select(counts, q.probability(logits[i]) - hot, A{0});
    });
    return counts ? RowLoss<A>{-q.log_probability(wanted), 1} : RowLoss<A>{0, 0};
  }
};

/// Σ p log(p / q), whose slope is q − p.
template <class A>
struct DivergenceTerm {
  const A* teacher_logits;

  template <class Team, class WithSlope>
  HX_KERNEL RowLoss<A> operator()(Team team, Index row, const A* logits, Index classes,
                                  const WithSlope& with_slope) const {
    const A* teacher = teacher_logits + row * classes;
    const auto q = Softmax<A>::of(team, logits, classes);
    const auto p = Softmax<A>::of(team, teacher, classes);
    const A sum = team.sum(classes, [&](Index i) {
      const A log_p = p.log_probability(teacher[i]);
      return exponential(log_p) * (log_p - q.log_probability(logits[i]));
    });
    with_slope([&](Index i) { return q.probability(logits[i]) - p.probability(teacher[i]); });
    return {sum, 1};
  }
};

}  // namespace detail

/// cross_entropy(linear(x, weight), targets), for x[..., d] and weight[classes, d].
template <class B, Operand X, Operand W, Operand Ids>
auto linear_cross_entropy(Recorder<B>& tape, const X& input, const W& weight, const Ids& target_ids,
                          const HeadLossOptions& options = {}) {
  static_assert(detail::check_same_scalar<ScalarOf<X>, ScalarOf<W>>());
  static_assert(std::same_as<ScalarOf<Ids>, std::int32_t>,
                "targets must be a tensor of std::int32_t");
  const auto x = tape.use(input);
  const auto targets = tape.use(target_ids);
  require(x.shape() == targets.shape().appended(x.shape().width()),
          "linear_cross_entropy: the input has shape ", x.shape(), " and the targets ",
          targets.shape(), ", but they must be [..., d] and [...]");
  detail::check_ids("linear_cross_entropy: the target", targets, weight.shape().rows(), true);
  const std::int32_t* wanted = targets.data();
  const detail::HeadChoice choice = detail::rows_that_count(tape, wanted, targets.size());
  return detail::head_loss(
      tape, "linear_cross_entropy", x, tape.use(weight), options,
      [&](Index first, Index /*rows*/) { return detail::CrossEntropyTerm{wanted + first}; },
      choice);
}

/// kl_divergence(linear(x, weight), linear(teacher_x, weight)). No gradient flows through the
/// teacher's logits.
template <class B, Operand X, Operand W, Operand Y>
auto linear_kl_divergence(Recorder<B>& tape, const X& input, const W& weight,
                          const Y& teacher_input, const HeadLossOptions& options = {}) {
  using T = ScalarOf<X>;
  static_assert(detail::check_same_scalar<T, ScalarOf<W>, ScalarOf<Y>>());
  const auto x = tape.use(input);
  const auto head = tape.use(weight);
  const auto teacher = tape.use(teacher_input);
  require(x.shape() == teacher.shape(), "linear_kl_divergence: the student's input has shape ",
          x.shape(), ", but the teacher's ", teacher.shape());
  return detail::head_loss(tape, "linear_kl_divergence", x, head, options,
                           [&](Index first, Index rows) {
                             const T* part = teacher.data() + first * x.shape().width();
                             return detail::DivergenceTerm<Wide<T>>{
                                 detail::head_logits(tape, part, rows, head, options.cap)};
                           });
}

}  // namespace hyperexpert
