#pragma once

#include <optional>
#include <string>

#include "hyperexpert/distill/fitting.hpp"

namespace hyperexpert {

/// Trains the student on the cache's training rows, and returns its errors on the held-out ones.
/// loss(tape, prediction, batch) is a mean over the batch's rows, as a variable of rank 0. With
/// `options.out` it can resume, and writes student.safetensors, metrics.jsonl and report.html.
template <Student S, class Loss = WeightedError>
Errors fit(const S& student, const Cache& cache, const FitOptions& options = {},
           const Loss& loss = {}, const TrainCallbacks& callbacks = {},
           const Communicator& ranks = {}) {
  using B = typename detail::InputOf<S>::BackendType;
  using T = typename detail::InputOf<S>::Scalar;
  Fitting<B, T, S> fitting(student, cache, Scaling(cache, ScaledStudent<S>), options);
  const std::filesystem::path file = options.out / "student.safetensors";
  std::optional<RunFolder> folder;
  if (!options.out.empty()) {
    const Record numbers{
        {"steps", options.steps}, {"batch", options.batch},           {"lr", options.lr},
        {"seed", options.seed},   {"buffer_mib", options.buffer_mib}, {"chunk", options.chunk}};
    Metadata settings{{"cache", detail::fingerprint(cache)}};
    for (const auto& number : numbers.items()) settings[number.key()] = number.value().dump();
    if (folder.emplace(options.out, options.run, settings).finished()) {
      load(file, student);
      return detail::student_errors<B, T>(student, cache, Split(cache.rows()).held_out_rows(),
                                          Scaling(cache.width()), options.chunk);
    }
  }
  auto log = fitting.run({"student", folder ? &*folder : nullptr, callbacks, ranks}, loss);
  const Errors errors = fitting.errors().front();
  require(std::isfinite(errors.rel_mse),
          "fit: training diverged, and the student's output is not finite. Try a lower `lr`");
  if (log && folder && ranks.rank() == 0) {
    save(file, student);
    Record figures{{"expert", detail::record_of(errors)}};
    figures["expert"]["parameters"] = count_parameters(student);
    fitting.finish(*folder, *log, figures);
  }
  return errors;
}

}  // namespace hyperexpert
