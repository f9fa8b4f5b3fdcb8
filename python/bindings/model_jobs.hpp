#pragma once

// From a model's folder to another, on either back end.

#include <cstdint>
#include <filesystem>
#include <hyperexpert/shrink/defaults.hpp>
#include <string>
#include <vector>

#include "arrays.hpp"
#include "options.hpp"

namespace bindings {

using Ids = nb::ndarray<std::int32_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

/// `watcher` has the methods of the package's Watcher. The result, and what it is shown, is JSON.
template <class B>
std::string distill_model(const std::filesystem::path& folder, const Ids& ids,
                          const std::filesystem::path& out, hx::DistillModelOptions options,
                          bool in_bf16, const nb::handle& watcher) {
  const auto described = [](const hx::ModelResult& result) {
    hx::Record record = result;
    record["summary"] = hx::summary_of(result);
    return record.dump();
  };
  options.job.more_config = hx::Record::parse(nb::cast<std::string>(watcher.attr("config")()));
  options.job.more_files = [&](const hx::ModelResult& result) {
    return nb::cast<hx::Metadata>(watcher.attr("files")(described(result)));
  };
  const hx::JobCallbacks callbacks{
      [&](const std::string& text) { watcher.attr("note")(hx::detail::valid_utf8(text)); },
      [&](const std::string& stage, double share) { watcher.attr("progress")(stage, share); },
      [&] { return nb::cast<bool>(watcher.attr("should_stop")()); }};
  const auto text =
      hx::HostIds::view(hx::Shape(std::span(ids.shape_ptr(), 2)), {ids.data(), ids.size()});
  return described(in_bf16
                       ? hx::distill_model<B, hx::bfloat16>(folder, text, out, options, callbacks)
                       : hx::distill_model<B, float>(folder, text, out, options, callbacks));
}

template <class B>
void bind_model_jobs(nb::module_& engine) {
  engine.def("distill_model", distill_model<B>);
}

/// What both back ends share.
inline void bind_model_options(nb::module_& engine) {
  using Options = hx::DistillModelOptions;
  bind_options<hx::JobOptions>(engine, "JobOptions")
      .def_rw("overwrite", &hx::JobOptions::overwrite)
      .def_rw("checkpoint_every", &hx::JobOptions::checkpoint_every)
      .def_rw("memory", &hx::JobOptions::memory);
  bind_options<Options>(engine, "DistillModelOptions")
      .def_rw("keep", &Options::keep)
      .def_rw("layers", &Options::layers)
      .def_rw("c", &Options::c)
      .def_rw("r", &Options::r)
      .def_rw("b", &Options::b)
      .def_rw("top_k", &Options::top_k)
      .def_rw("form", &Options::form)
      .def_rw("normalize", &Options::normalize)
      .def_rw("steps", &Options::steps)
      .def_rw("batch", &Options::batch)
      .def_rw("lr", &Options::lr)
      .def_rw("seed", &Options::seed)
      .def_rw("lean", &Options::lean)
      .def_rw("multiple", &Options::multiple)
      .def_rw("buffer_mib", &Options::buffer_mib)
      .def_rw("exact", &Options::exact)
      .def_rw("job", &Options::job);
  engine.def("read_ids", [](const std::filesystem::path& file, const std::filesystem::path& model) {
    auto* ids = new hx::HostIds(hx::read_ids<Cpu>(file, hx::read_decoder_options(model)));
    const nb::capsule owner(ids,
                            [](void* held) noexcept { delete static_cast<hx::HostIds*>(held); });
    const std::vector<std::size_t> shape(ids->shape().begin(), ids->shape().end());
    return nb::ndarray<nb::numpy, std::int32_t>(ids->mutable_data(), 2, shape.data(), owner);
  });

  using Defaults = hx::ShrinkDefaults;
  nb::class_<Defaults>(engine, "ShrinkDefaults")
      .def_ro_static("survey_tokens", &Defaults::survey_tokens)
      .def_ro_static("held_out_every", &Defaults::held_out_every)
      .def_static("passes", &Defaults::passes);
}

}  // namespace bindings
