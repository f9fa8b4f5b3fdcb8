#pragma once

// Fitting students to a teacher's layer, on either back end.

#include <algorithm>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>

#include "arrays.hpp"

namespace bindings {

using Progress = std::function<void(Index step, Index steps)>;

/// The enumerator at the place of the attribute's value among the names.
template <class Enum>
Enum choice(const nb::handle& value, std::initializer_list<std::string_view> names) {
  const auto name = nb::cast<std::string>(value);
  const auto* found = std::find(names.begin(), names.end(), name);
  hx::require(found != names.end(), "the engine does not know '", name, "'");
  return static_cast<Enum>(found - names.begin());
}

/// From the package's Form.
inline hx::BlockForm form_of(const nb::handle& form) {
  const auto whole = [&](const char* name) { return nb::cast<Index>(form.attr(name)); };
  const auto real = [&](const char* name) { return nb::cast<double>(form.attr(name)); };
  return {.d = whole("d"),
          .norm = choice<hx::InputNorm>(form.attr("norm"), {"rms", "layer", "none"}),
          .eps = real("eps"),
          .norm_offset = real("norm_offset"),
          .activation = choice<hx::Activation>(
              form.attr("activation"), {"silu", "gelu", "gelu_tanh", "relu", "clamped_silu"}),
          .multiplier = real("multiplier"),
          .top_k = whole("top_k"),
          .sigmoid_scores = choice<bool>(form.attr("scores"), {"softmax", "sigmoid"}),
          .renormalize = nb::cast<bool>(form.attr("renormalize")),
          .routed_scale = real("routed_scale"),
          .groups = whole("groups"),
          .top_groups = whole("top_groups"),
          .group_best = whole("group_best")};
}

/// Python runs at each step, so Ctrl-C ends a fit.
inline hx::TrainCallbacks reporting(const Progress& progress, Index& steps) {
  return {.on_start = [&](const std::string& /*label*/, Index /*step*/, Index all) { steps = all; },
          .on_step = [&](Index step, double /*loss*/) { progress(step, steps); }};
}

/// A block on the memory of Python's arrays.
template <class B>
struct SharedBlock {
  ArraysOn<B> arrays;
  hx::HyperBlock<B, float> block;

  SharedBlock(const nb::handle& form, ArraysOn<B> named)
      : arrays(std::move(named)), block(form_of(form), views<B>(arrays)) {}
};

/// A teacher's block with its cache, measured once for any number of students.
template <class B>
class Layer {
  using Arrays = ArraysOn<B>;

 public:
  Layer(const nb::handle& form, Arrays arrays, hx::Cache cache, const Array& sensitivity,
        const hx::NeuronOptions& options)
      : teacher_(form, std::move(arrays)),
        cache_(std::move(cache)),
        loss_(cache_, view(sensitivity).clone()),
        neurons_(teacher_.block, cache_, loss_, options) {}

  const std::vector<hx::WidthCosts>& costs() {
    if (!costs_) costs_ = neurons_.costs();
    return *costs_;
  }

  Arrays narrowed(const std::vector<Index>& widths) const {
    return arrays_of(neurons_.narrowed(widths).tensors());
  }

  Arrays within_budget(const hx::StudentSize& size) {
    return arrays_of(hx::within_budget(neurons_, costs(), size).tensors());
  }

  hx::Refined refine(const Arrays& student, const hx::RefineOptions& options,
                     const Progress& progress) const {
    Index steps = 0;
    const hx::HyperBlock<B, float> block(teacher_.block.form, views<B>(student));
    return hx::refine(block, cache_, loss_, options, reporting(progress, steps));
  }

 private:
  SharedBlock<B> teacher_;
  hx::Cache cache_;
  hx::PredictedKl<B, float> loss_;
  hx::Neurons<B, float> neurons_;
  std::optional<std::vector<hx::WidthCosts>> costs_;
};

/// A sensitivity, and a Gram matrix's mean, are on the host.
template <class B>
void bind_layer(nb::module_& engine) {
  using nb::arg;
  using Gram = hx::Gram<B, float>;
  engine.def(
      "cache_of",
      [](const ArrayOn<B>& x, const ArrayOn<B>& y) { return hx::Cache(view<B>(x), view<B>(y)); },
      arg("x").noconvert(), arg("y").noconvert(), nb::keep_alive<0, 1>(), nb::keep_alive<0, 2>());
  nb::class_<Gram>(engine, "Gram")
      .def(nb::init<Index>())
      .def("add", [](Gram& gram, const ArrayOn<B>& rows) { gram.add(view<B>(rows)); })
      .def("mean", [](const Gram& gram) { return array_of(gram.divided_by(gram.rows())); });
  nb::class_<Layer<B>>(engine, "Layer")
      .def(nb::init<nb::handle, ArraysOn<B>, hx::Cache, Array, hx::NeuronOptions>(),
           nb::keep_alive<1, 4>())
      .def("costs", &Layer<B>::costs, nb::rv_policy::copy)
      .def("narrowed", &Layer<B>::narrowed)
      .def("within_budget", &Layer<B>::within_budget)
      .def("refine", &Layer<B>::refine, arg("student").noconvert(), arg("options"),
           arg("progress"));
  engine.def("set_threads", hx::set_cpu_threads);
}

}  // namespace bindings
