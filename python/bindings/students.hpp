#pragma once

// Caches, budgets and experts from scratch, which are on the host.

#include <optional>
#include <utility>

#include "layer.hpp"

namespace bindings {

/// A GemmaHyperExpert from scratch, by distill's recipe: its tensors, and its held-out errors.
inline std::pair<ArraysOn<Cpu>, std::string> distill(const hx::Cache& cache, std::optional<Index> c,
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
  hx::detail::LayerStudents<Cpu, float> run(cache, {{"expert", sizes}}, options);
  run.fitting.run({.callbacks = reporting(progress, steps)});
  const hx::Errors errors = run.fitting.errors().front();
  hx::require(std::isfinite(errors.rel_mse), "distill: training diverged. Try a lower `lr`");
  return {arrays_of(hx::named_tensors<Cpu, float>(std::get<0>(run.students.models.front()))),
          hx::Record(errors).dump()};
}

inline void bind_students(nb::module_& module) {
  using nb::arg;
  nb::class_<hx::Cache>(module, "Cache").def(nb::init<std::filesystem::path>());
  nb::class_<hx::WidthCosts>(module, "WidthCosts")
      .def(nb::init<std::vector<double>, Index, bool>())
      .def_ro("kl", &hx::WidthCosts::kl)
      .def_ro("per_neuron", &hx::WidthCosts::per_neuron)
      .def_ro("removable", &hx::WidthCosts::removable);
  module.def("share_widths", hx::share_widths);
  module.def("distill", distill, arg("cache"), arg("c").none(), arg("r"), arg("b").none(),
             arg("parameters").none(), arg("steps"), arg("batch"), arg("lr").none(), arg("seed"),
             arg("normalize"), arg("progress"));
}

}  // namespace bindings
