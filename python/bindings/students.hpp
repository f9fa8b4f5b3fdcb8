#pragma once

// Caches, budgets and experts from scratch, which are on the host.

#include <hyperexpert/shrink/model_widths.hpp>
#include <optional>
#include <utility>

#include "layer.hpp"
#include "options.hpp"

namespace bindings {

/// A GemmaHyperExpert from scratch, by distill's recipe: its tensors, and its held-out errors.
inline std::pair<ArraysOn<Cpu>, std::string> distill(const hx::Cache& cache,
                                                     const hx::DistillOptions& options,
                                                     std::optional<Index> parameters,
                                                     const Progress& progress) {
  Index steps = 0;
  hx::detail::check_options(options, hx::DType::fp32);
  const auto sizes = parameters ? hx::detail::sizes_within(cache.width(), *parameters, options)
                                : hx::detail::size_grid(cache.width(), options).front();
  hx::detail::LayerStudents<Cpu, float> run(cache, {{"expert", sizes}}, options);
  run.fitting.run({.callbacks = reporting(progress, steps)});
  const hx::Errors errors = run.fitting.errors().front();
  hx::require(std::isfinite(errors.rel_mse), "distill: training diverged. Try a lower `lr`");
  return {arrays_of(hx::named_tensors<Cpu, float>(std::get<0>(run.students.models.front()))),
          hx::Record(errors).dump()};
}

/// The x and y of some rows, each [rows, d].
inline std::pair<Array, Array> read_rows(const hx::Cache& cache, const std::vector<Index>& rows) {
  hx::CacheReader reader(cache);
  const auto pairs = reader.read_on<Cpu>(rows);
  return {array_of(pairs.x.clone()), array_of(pairs.y.clone())};
}

inline void bind_students(nb::module_& module) {
  using nb::arg;
  nb::enum_<hx::GeneratorForm>(module, "GeneratorForm")
      .value("reference", hx::GeneratorForm::reference)
      .value("gated", hx::GeneratorForm::gated);
  bind_options<hx::StudentSize>(module, "StudentSize")
      .def_rw("parameters", &hx::StudentSize::parameters)
      .def_rw("multiple", &hx::StudentSize::multiple)
      .def_rw("generator_share", &hx::StudentSize::generator_share)
      .def_rw("rank", &hx::StudentSize::rank)
      .def_rw("base_share", &hx::StudentSize::base_share)
      .def_rw("seed", &hx::StudentSize::seed);
  bind_options<hx::NeuronOptions>(module, "NeuronOptions")
      .def_rw("narrow_expert_ridge", &hx::NeuronOptions::narrow_expert_ridge);
  bind_options<hx::RefineOptions>(module, "RefineOptions")
      .def_rw("passes", &hx::RefineOptions::passes)
      .def_rw("seed", &hx::RefineOptions::seed);
  bind_options<hx::DistillOptions>(module, "DistillOptions")
      .def_rw("c", &hx::DistillOptions::c)
      .def_rw("r", &hx::DistillOptions::r)
      .def_rw("b", &hx::DistillOptions::b)
      .def_rw("steps", &hx::DistillOptions::steps)
      .def_rw("batch", &hx::DistillOptions::batch)
      .def_rw("lr", &hx::DistillOptions::lr, arg().none())
      .def_rw("seed", &hx::DistillOptions::seed)
      .def_rw("normalize", &hx::DistillOptions::normalize)
      .def_rw("form", &hx::DistillOptions::form)
      .def_rw("top_k", &hx::DistillOptions::top_k);
  nb::class_<hx::Refined>(module, "Refined")
      .def_ro("before", &hx::Refined::before)
      .def_ro("after", &hx::Refined::after);
  nb::class_<hx::Cache>(module, "Cache").def("read", read_rows);
  module.def(
      "open_cache",
      [](const std::filesystem::path& folder, bool uint16_is_bf16) {
        return hx::Cache(folder, {.uint16_is_bfloat16 = uint16_is_bf16});
      },
      arg("folder"), arg("uint16_is_bf16") = false);
  nb::class_<hx::WidthCosts>(module, "WidthCosts")
      .def(nb::init<std::vector<double>, Index, bool>())
      .def_ro("kl", &hx::WidthCosts::kl)
      .def_ro("per_neuron", &hx::WidthCosts::per_neuron)
      .def_ro("removable", &hx::WidthCosts::removable);
  module.def("width_step", hx::detail::width_step);
  module.def("even_widths", hx::even_widths);
  module.def("share_widths", hx::share_widths);
  module.def("distill", distill, arg("cache"), arg("options"), arg("parameters").none(),
             arg("progress"));
}

}  // namespace bindings
