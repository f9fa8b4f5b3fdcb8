#pragma once

#include "hyperexpert/ops/row_loss.hpp"
#include "hyperexpert/ops/softmax.hpp"

namespace hyperexpert {
namespace detail {

/// A row's divergence, and its gradient, softmax(student) − softmax(teacher).
template <class T>
struct DivergenceRows {
  Index classes;
  const T* student;
  const T* teacher;
  Wide<T>* divergence;  // [rows]
  Wide<T>* slope;       // [rows, classes]

  template <class Team>
  HX_KERNEL void operator()(Team team, Index row) const {
    using A = Wide<T>;
    const Index first = row * classes;
    const auto q = Softmax<A>::of(team, student + first, classes);
    const auto p = Softmax<A>::of(team, teacher + first, classes);
    const A sum = team.sum(classes, [&](Index i) {
      const A log_p = p.log_probability(widen(teacher[first + i]));
      const A weight = exponential(log_p);
      return select(weight == 0, A{0},
                    weight * (log_p - q.log_probability(widen(student[first + i]))));
    });
    team.once([&] { divergence[row] = sum; });
    team.for_each(classes, [&](Index i) {
      slope[first + i] =
          q.probability(widen(student[first + i])) - p.probability(widen(teacher[first + i]));
    });
  }
};

}  // namespace detail

/// The mean over rows of KL(softmax(teacher) ‖ softmax(student)), for logits [..., classes], as a
/// Wide<T> of rank 0. The teacher gets no gradient.
template <class B, Operand X, Operand Y>
auto kl_divergence(Recorder<B>& tape, const X& student_logits, const Y& teacher_logits) {
  using T = ScalarOf<X>;
  using A = Wide<T>;
  static_assert(detail::check_same_scalar<T, ScalarOf<Y>>());
  const auto student = tape.use(student_logits);
  const auto teacher = tape.use(teacher_logits);
  require(student.shape() == teacher.shape(), "kl_divergence: the student's logits have shape ",
          student.shape(), ", but the teacher's ", teacher.shape());
  require(student.size() > 0, "kl_divergence: the batch of shape ", student.shape(), " is empty");
  const Index rows = student.shape().rows();

  const detail::DivergenceRows<T> each{student.shape().width(), student.data(), teacher.data(),
                                       workspace<A>(tape, rows),
                                       workspace<A>(tape, student.size())};
  for_each_row<B>(rows, each.classes, each);
  return detail::mean_of_rows(tape, "kl_divergence", student, each.divergence, each.slope);
}

}  // namespace hyperexpert
