#pragma once

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/optim/adamw.hpp"
#include "hyperexpert/report/summary.hpp"
#include "hyperexpert/train/linear_map.hpp"
#include "hyperexpert/train/loop.hpp"
#include "hyperexpert/train/student_steps.hpp"

namespace hyperexpert {

struct FitOptions {
  Index steps = 1500;
  Index batch = 512;  // over all ranks
  double lr = 1e-3;   // the peak
  std::uint64_t seed = 0;
  AdamWOptions optimizer{.beta2 = 0.99, .eps = 1e-10, .weight_decay = 0};  // its lr is not used
  double max_gradient_norm = 1;
  Index buffer_mib = 128;
  Index chunk = 1;              // StreamOptions::chunk
  std::filesystem::path out{};  // none: no checkpoint, log or report
  RunOptions run{};
  bool log_held_out = true;  // errors on a sample, 15 times in a run that has a log
};

namespace detail {

inline void check_training(const char* who, Index steps, double lr, const StreamOptions& stream) {
  require_counts(who, {{"steps", steps}});
  require(lr > 0 && std::isfinite(lr), who, ": `lr` must be finite and above 0, but is ", lr);
  checked(who, stream);
}

/// Tells caches apart by their sizes and a sample of their values, wherever they lie.
inline std::string fingerprint(const Cache& cache) {
  require(cache.rows() >= Split::least_rows, cache.name(), " has ", cache.rows(),
          " tokens, but holding out a tenth needs at least ", Split::least_rows);
  CacheReader reader(cache);
  const Tokens& sample = reader.read(Split(cache.rows()).training_rows(256));
  std::uint64_t hash = 0;
  for (std::size_t i = 0; i < sample.x.size(); ++i) {
    hash = random_bits(hash + bit_cast<std::uint32_t>(sample.x[i]),
                       bit_cast<std::uint32_t>(sample.y[i]));
  }
  return concat(cache.rows(), " rows of width ", cache.width(), ", sample ", &std::hex, hash);
}

}  // namespace detail

/// Trains a Student, or several SideBySide, on a cache. Both must outlive it.
template <class B, class T, class M>
class Fitting {
 public:
  /// The log calls them by `names`. The scaling must rescale just if they are ScaledStudents.
  Fitting(const M& students, const Cache& cache, Scaling scaling, FitOptions options,
          std::vector<std::string> names = {"expert"})
      : students_(students),
        cache_(cache),
        scaling_(std::move(scaling)),
        options_(std::move(options)),
        names_(std::move(names)),
        split_(cache.rows()) {
    detail::check_training("fit", options_.steps, options_.lr, stream_options());
    for_each_model(students, [&]<Student S>(std::size_t /*index*/, const S& student) {
      require(scaling_.rescales == ScaledStudent<S>, "fit: the Scaling does not suit the student");
      bool trains = false;
      for_each_parameter(student,
                         [&](auto /*name*/, auto& weights) { trains |= !weights.frozen(); });
      require(trains, "fit: the student has no trainable parameter, or all are frozen");
    });
    errors(2);  // refuses a student whose shapes do not fit
  }

  /// Trains, and leaves the students in the cache's own units. Returns what run_steps does.
  template <class Loss = WeightedError>
  std::optional<MetricsLog> run(const RunContext& context, const Loss& loss_of = {}) {
    AdamW optimizer(students_, options_.optimizer);
    detail::BatchGradients<B, T, M, Loss> gradients(students_, cache_, stream_options(), loss_of,
                                                    context.ranks);
    const StepPlan plan{
        options_.steps,
        [&](Index step) { return options_.lr * detail::rate_fraction(step, options_.steps); },
        std::ref(gradients),
        [&](const StepReport& report, MetricsLog& log) { log_step(report, optimizer.lr(), log); },
        options_.max_gradient_norm};
    std::optional<MetricsLog> log = run_steps(students_, optimizer, plan, context);
    for_each_model(students_, [&]<class S>(std::size_t /*index*/, const S& student) {
      if constexpr (ScaledStudent<S>) student.fold(scaling_);
    });
    folded_ = true;
    if (log) detail::require_not_diverged(students_, context.label);
    return log;
  }

  /// Each student's, over the held-out rows or a sample of them.
  std::vector<Errors> errors(Index most_rows = INT64_MAX) const {
    std::vector<Errors> all;
    for_each_model(students_, [&](std::size_t /*index*/, const auto& student) {
      all.push_back(detail::student_errors<B, T>(student, cache_, split_.held_out_rows(most_rows),
                                                 folded_ ? Scaling(cache_.width()) : scaling_,
                                                 options_.chunk));
    });
    return all;
  }

  /// Call it once the weights are saved. It adds the identity and the linear map to the students'
  /// figures, shows that map to `keep_linear`, and writes the report and the result.
  void finish(const RunFolder& folder, MetricsLog& log, const Record& figures,
              const std::string& layer = "",
              const std::function<void(const detail::LinearMap<B>&)>& keep_linear = {}) const {
    const Index d = cache_.width();
    const std::vector<Index> held_out = split_.held_out_rows();
    const std::vector<Index> rows = split_.training_rows(linear_map_rows());
    const detail::LinearMap<B> linear(cache_, scaling_, rows);
    if (keep_linear) keep_linear(linear);

    Record result{{"held_out_rows", split_.held_out_ranges()}, {"rows", cache_.rows()}, {"d", d}};
    result.update(figures);
    const auto unchanged = [](const Tokens& tokens) { return std::vector<float>(tokens.x.size()); };
    const auto mapped = [&](const Tokens& tokens) { return linear.change(tokens); };
    result["identity"] = measure_errors(cache_, held_out, unchanged);
    result["linear"] = measure_errors(cache_, held_out, mapped);
    result["linear"].update({{"parameters", (d + 1) * d}, {"fitted_rows", rows.size()}});
    result["settings"] = folder.settings();
    detail::layer_report({layer, log.records(), result}).write(folder.path() / "report.html");
    folder.finish(log, result);
  }

 private:
  StreamOptions stream_options() const {
    return {options_.batch, options_.seed, options_.buffer_mib, options_.chunk, 0,
            options_.steps, scaling_};
  }

  void log_step(const StepReport& report, double lr, MetricsLog& log) const {
    const Index step = report.step;
    const auto every = [&](Index period) { return step % period == 0 || step == options_.steps; };
    if (step == 1 || every(detail::ceil_div(options_.steps, 300))) {
      Record record{{"event", "train"}, {"step", step}, {"loss", report.loss}};
      record.update({{"gradient_norm", report.gradient_norm}, {"lr", lr}});
      log.write(record);
    }
    if (!options_.log_held_out || !every(std::max<Index>(options_.steps / 15, 10))) return;
    Record record{{"event", "held_out"}, {"step", step}};
    for (std::size_t i = 0; const Errors& found : errors(1024)) record[names_.at(i++)] = found;
    log.write(record);
  }

  /// What a twentieth of training's work, or a moment, pays for. Past 128 rows a channel, more
  /// would gain under 1 %.
  Index linear_map_rows() const {
    const auto d = static_cast<double>(cache_.width());
    const double training = 5 * static_cast<double>(count_parameters(students_)) *
                            static_cast<double>(options_.steps * options_.batch);
    const double affordable = std::max(training / 20, 2e11) / (4 * d * d);
    return static_cast<Index>(std::clamp(affordable, 4 * d, std::max(128 * d, 65536.0)));
  }

  const M& students_;
  const Cache& cache_;
  Scaling scaling_;
  FitOptions options_;
  std::vector<std::string> names_;
  Split split_;
  bool folded_ = false;
};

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
  std::optional<FolderLock> lock;
  std::optional<RunFolder> folder;
  if (!options.out.empty()) {
    if (ranks.rank() == 0) lock.emplace(options.out);
    ranks.barrier();
    const Record numbers{
        {"steps", options.steps}, {"batch", options.batch},           {"lr", options.lr},
        {"seed", options.seed},   {"buffer_mib", options.buffer_mib}, {"chunk", options.chunk}};
    Metadata settings{{"cache", detail::fingerprint(cache)}};
    for (const auto& number : numbers.items()) settings[number.key()] = number.value().dump();
    if (folder.emplace(options.out, options.run, settings, file.filename().string()).finished()) {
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
    save(file, student, cache.provenance());
    Record figures{{"expert", errors}};
    figures["expert"]["parameters"] = count_parameters(student);
    fitting.finish(*folder, *log, figures);
  }
  return errors;
}

}  // namespace hyperexpert
