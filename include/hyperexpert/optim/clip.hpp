#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/ops/squared_error.hpp"

namespace hyperexpert {

/// What clip_grad_norm returns. It converts to double, and only that waits for a GPU.
class GradientNorm {
 public:
  GradientNorm() = default;

  template <class B>
  explicit GradientNorm(std::shared_ptr<Tensor<B, double>> value)
      : value_(std::move(value)), read_([](const void* cell) {
          return static_cast<const Tensor<B, double>*>(cell)->item();
        }) {}

  operator double() const { return value_ ? read_(value_.get()) : 0; }

 private:
  std::shared_ptr<const void> value_;
  double (*read_)(const void*) = nullptr;
};

namespace detail {

struct GlobalNorm {
  Partials squares;
  double* norm;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index /*row*/) const {
    const double total = squares.total(team);
    team.once([&] { *norm = square_root(total); });
  }
};

template <class T>
struct ClipChunks {
  T* gradient;
  Index size;
  Index chunk;
  const double* norm;
  double max_norm;

  template <class Team>
  HX_KERNEL void operator()(Team team, Index piece) const {
    const auto factor = static_cast<Wide<T>>(max_norm / (*norm + 1e-6));
    if (factor >= 1) return;
    T* part = gradient + piece * chunk;
    team.for_each(smaller(chunk, size - piece * chunk),
                  [&](Index i) { part[i] = static_cast<T>(factor * widen(part[i])); });
  }
};

/// A cell that no GradientNorm refers to. There are two from the start, because a loop may hold one
/// step's norm while it takes the next.
template <class B>
std::shared_ptr<Tensor<B, double>> free_cell() {
  const auto make = [] { return std::make_shared<Tensor<B, double>>(Shape{}); };
  thread_local std::vector cells{make(), make()};
  for (const auto& cell : cells) {
    if (cell.use_count() == 1) return cell;
  }
  return cells.emplace_back(make());
}

/// f(gradient) for each parameter of type Parameter<B, T> that has one.
template <class B, class T, class M, class F>
void for_each_gradient(const M& module, const F& f) {
  for_each_parameter_path(module, [&]<class P>(const Path& /*path*/, P& parameter) {
    static_assert(std::same_as<P, Parameter<B, T>>,
                  "clip_grad_norm needs all parameters on one back end and of one scalar type");
    if (parameter.has_grad()) f(parameter.grad());
  });
}

template <class B, class T, class M>
GradientNorm clip_gradients(const M& module, double max_norm) {
  using Sum = SumChunks<Square<T>>;
  Recorder<B>& recorder = inference_recorder<B>();
  const Scope<B> scratch(recorder);
  Index count = 0;
  Index chunks = 0;
  // Room for every parameter, so that the scratch does not depend on which have a gradient.
  for_each_parameter_path(module, [&](const Path& /*path*/, const auto& parameter) {
    ++count;
    chunks += ceil_div(parameter.size(), B::chunk);
  });
  auto* squares = workspace<double>(recorder, chunks);
  const auto sums = host_workspace<Rows<Sum>>(recorder, count);
  const auto clips = host_workspace<Rows<ClipChunks<T>>>(recorder, count);
  auto cell = free_cell<B>();
  double* norm = cell->mutable_data();

  std::size_t used = 0;
  chunks = 0;
  for_each_gradient<B, T>(module, [&](Tensor<B, T> gradient) {
    const Index size = gradient.size();
    const Index pieces = ceil_div(size, B::chunk);
    sums[used] = {pieces, B::chunk, {{gradient.data()}, size, B::chunk, squares + chunks}};
    clips[used++] = {pieces, B::chunk, {gradient.mutable_data(), size, B::chunk, norm, max_norm}};
    chunks += pieces;
  });
  run<B>(RowsBatch<Sum>{sums.first(used)});
  for_each_row<B>(1, chunks, GlobalNorm{{squares, chunks}, norm});
  run<B>(RowsBatch<ClipChunks<T>>{clips.first(used)});
  return GradientNorm(std::move(cell));
}

}  // namespace detail

/// Scales all gradients by min(1, max_norm / (‖g‖ + 1e-6)), and returns ‖g‖ as it was before.
template <class M>
GradientNorm clip_grad_norm(const M& model, double max_norm) {
  require(max_norm >= 0, "clip_grad_norm: max_norm must not be negative, but is ", max_norm);
  // A module's back end and scalar type show only in its parameters.
  GradientNorm (*clip)(const M&, double) = nullptr;
  detail::for_each_parameter_path(
      model, [&]<class B, class T>(const auto& /*path*/, Parameter<B, T>& /*parameter*/) {
        clip = detail::clip_gradients<B, T, M>;
      });
  return clip != nullptr ? clip(model, max_norm) : GradientNorm();
}

}  // namespace hyperexpert
