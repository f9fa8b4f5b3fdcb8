// hyperexpert._engine: the library, as the Python package uses it. Its types are in _engine.pyi.

#include <hyperexpert/pretrained/model_files.hpp>

#include "decoder.hpp"
#include "kernels.hpp"
#include "model_jobs.hpp"
#include "students.hpp"

namespace {

using Points = std::vector<std::pair<double, double>>;

void add_chart(hx::Report& report, const std::string& title, const std::string& x_label,
               const std::string& y_label, const std::vector<std::pair<std::string, Points>>& lines,
               bool log_y) {
  hx::Chart chart{title, x_label, y_label, {}, log_y};
  for (const auto& [name, points] : lines) {
    hx::Series& series = chart.series.emplace_back(hx::Series{name});
    for (const auto& [x, y] : points) series.points.push_back({x, y});
  }
  report.chart(chart);
}

}  // namespace

NB_MODULE(_engine, module) {
  const nb::exception<hx::Error> error(module, "Error", PyExc_ValueError);
  bindings::bind_kernels(module);
  bindings::bind_students(module);
  bindings::bind_decoder(module);
  bindings::bind_layer<bindings::Cpu>(module);
  bindings::bind_model_options(module);
  bindings::bind_model_jobs<bindings::Cpu>(module);
  module.def("model_files", [](const std::filesystem::path& folder) {
    const hx::ModelFiles files = hx::model_files(folder);
    return std::pair(files.kept, files.left);
  });
  module.def("copy_file", [](const std::filesystem::path& from, const std::filesystem::path& to) {
    hx::detail::write_copy(to, hx::detail::InputFile(from));
  });
  nb::class_<hx::Report>(module, "Report")
      .def(nb::init<std::string>())
      .def("heading", [](hx::Report& report, const std::string& text) { report.heading(text); })
      .def("paragraph", [](hx::Report& report, const std::string& text) { report.paragraph(text); })
      .def("table", &hx::Report::table)
      .def("chart", add_chart)
      .def("html", &hx::Report::html);
}
