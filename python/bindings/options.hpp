#pragma once

#include <nanobind/nanobind.h>

namespace bindings {

namespace nb = nanobind;

/// A struct of options. Python sets its fields by keyword, and the others keep their defaults.
template <class Options>
nb::class_<Options> bind_options(nb::module_& module, const char* name) {
  const auto construct = [](nb::pointer_and_handle<Options> self, const nb::kwargs& fields) {
    new (self.p) Options{};
    nb::inst_mark_ready(self.h);
    for (const auto& [field, value] : fields) nb::setattr(self.h, field, value);
  };
  return nb::class_<Options>(module, name).def("__init__", construct);
}

}  // namespace bindings
