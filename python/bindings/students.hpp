#pragma once

// Fitting students to a layer.

#include <algorithm>
#include <functional>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "arrays.hpp"

namespace bindings {

using Block = hx::HyperBlock<B, float>;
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
struct SharedBlock {
  Arrays arrays;
  Block block;

  SharedBlock(const nb::handle& form, Arrays named)
      : arrays(std::move(named)), block(form_of(form), views(arrays)) {}

  /// out = y − x, in one piece, so that each expert's weights are read once.
  void change(const Array& x, const Array& out) const {
    hx::Recorder<B>& tape = hx::detail::inference_recorder<B>();
    const hx::Recorder<B>::Scope scratch(tape);
    Block::Pass pass = block.fire(tape, tape.use(view(x)));
    const auto result = block.finish(tape, pass);
    view(out).assign(std::span(result.data(), static_cast<std::size_t>(result.size())));
  }
};

/// A teacher's block with its cache, measured once for any number of students.
class Layer {
 public:
  Layer(const nb::handle& form, Arrays arrays, hx::Cache cache, const Array& sensitivity)
      : teacher_(form, std::move(arrays)),
        cache_(std::move(cache)),
        loss_(cache_, view(sensitivity).clone()),
        neurons_(teacher_.block, cache_, loss_) {}

  const std::vector<hx::WidthCosts>& costs() {
    if (!costs_) costs_ = neurons_.costs();
    return *costs_;
  }

  Arrays narrowed(const std::vector<Index>& widths) const {
    return arrays_of(neurons_.narrowed(widths).tensors());
  }

  Arrays within_budget(Index parameters, Index multiple, double generator_share, Index rank,
                       double base_share, std::uint64_t seed) {
    const hx::StudentSize size{parameters, multiple, generator_share, rank, base_share, seed};
    return arrays_of(hx::within_budget(neurons_, costs(), size).tensors());
  }

  std::tuple<double, double, double> refine(const Arrays& student, double passes,
                                            std::uint64_t seed, const Progress& progress) const {
    Index steps = 0;
    const hx::RefineOptions options{.passes = passes, .seed = seed};
    const hx::Refined kl = hx::refine(Block(teacher_.block.form, views(student)), cache_, loss_,
                                      options, reporting(progress, steps));
    return {kl.without, kl.before, kl.after};
  }

 private:
  SharedBlock teacher_;
  hx::Cache cache_;
  hx::PredictedKl<B, float> loss_;
  hx::Neurons<B, float> neurons_;
  std::optional<std::vector<hx::WidthCosts>> costs_;
};

/// A GemmaHyperExpert from scratch, by distill's recipe: its tensors, and its held-out errors.
inline std::pair<Arrays, std::string> distill(const hx::Cache& cache, std::optional<Index> c,
                                              Index r, std::optional<Index> b,
                                              std::optional<Index> parameters, Index steps,
                                              Index batch, std::optional<double> lr,
                                              std::uint64_t seed, bool normalize,
                                              const Progress& progress) {
  const auto list = [](std::optional<Index> size) {
    return size ? std::vector{*size} : std::vector<Index>{};
  };
  const hx::DistillOptions options{list(c), {r}, list(b), steps, batch, lr, seed, normalize};
  hx::detail::check_options(options, hx::DType::fp32);
  const auto sizes = parameters ? hx::detail::sizes_within(cache.width(), *parameters, options)
                                : hx::detail::size_grid(cache.width(), options).front();
  hx::detail::LayerStudents<B, float> run(cache, {{"expert", sizes}}, options);
  run.fitting.run({.callbacks = reporting(progress, steps)});
  const hx::Errors errors = run.fitting.errors().front();
  hx::require(std::isfinite(errors.rel_mse), "distill: training diverged. Try a lower `lr`");
  return {arrays_of(hx::named_tensors<B, float>(std::get<0>(run.students.models.front()))),
          hx::Record(errors).dump()};
}

inline void bind_students(nb::module_& module) {
  using nb::arg;
  nb::class_<hx::Cache>(module, "Cache")
      .def(nb::init<std::filesystem::path>())
      .def(
          "__init__",
          [](hx::Cache* cache, const Array& x, const Array& y) {
            new (cache) hx::Cache(view(x), view(y));
          },
          arg("x").noconvert(), arg("y").noconvert(), nb::keep_alive<1, 2>(),
          nb::keep_alive<1, 3>());
  nb::class_<hx::WidthCosts>(module, "WidthCosts")
      .def(nb::init<std::vector<double>, Index, bool>())
      .def_ro("kl", &hx::WidthCosts::kl)
      .def_ro("per_neuron", &hx::WidthCosts::per_neuron)
      .def_ro("removable", &hx::WidthCosts::removable);
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<nb::handle, Arrays, hx::Cache, Array>(), nb::keep_alive<1, 4>())
      .def("costs", &Layer::costs, nb::rv_policy::copy)
      .def("narrowed", &Layer::narrowed)
      .def("within_budget", &Layer::within_budget)
      .def("refine", &Layer::refine, arg("student").noconvert(), arg("passes"), arg("seed"),
           arg("progress"));
  module.def("share_widths", hx::share_widths);
  module.def("distill", distill, arg("cache"), arg("c").none(), arg("r"), arg("b").none(),
             arg("parameters").none(), arg("steps"), arg("batch"), arg("lr").none(), arg("seed"),
             arg("normalize"), arg("progress"));
  nb::class_<SharedBlock>(module, "Block")
      .def(nb::init<nb::handle, Arrays>())
      .def("change", &SharedBlock::change, arg("x"), arg("out").noconvert());
}

}  // namespace bindings
