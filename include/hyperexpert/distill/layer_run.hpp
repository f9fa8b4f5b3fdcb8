#pragma once

// One layer, from its cache to its files.

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

#include "hyperexpert/distill/layers.hpp"
#include "hyperexpert/distill/linear_map.hpp"
#include "hyperexpert/distill/summary.hpp"
#include "hyperexpert/distill/trainer.hpp"

namespace hyperexpert::detail {

inline Record record_of(const Errors& errors) {
  return {{"rel_mse", errors.rel_mse},
          {"pooled", errors.pooled},
          {"median", errors.median},
          {"per_token", errors.per_token}};
}

inline Record record_of(const Errors& errors, const Student& student) {
  Record record = record_of(errors);
  record["parameters"] = student.parameters();
  if (!student.dense) record.update({{"c", student.sizes.c}, {"r", student.sizes.r}});
  record["b"] = student.sizes.b;
  return record;
}

/// The rows to fit the linear map on: what a twentieth of training's work, or a moment, pays for.
/// Past 128 rows a channel, more would gain under 1 %.
inline Index linear_map_rows(Index width, double parameters, const DistillOptions& options) {
  const auto d = static_cast<double>(width);
  const double training = 5 * parameters * static_cast<double>(options.steps * options.batch);
  const double affordable = std::max(training / 20, 2e11) / (4 * d * d);
  return static_cast<Index>(std::clamp(affordable, 4 * d, std::max(128 * d, 65536.0)));
}

template <class B, class T>
class LayerRun {
 public:
  /// `root` is the whole job's folder. All of `ranks` train, and the first of them writes.
  LayerRun(const LayerJob& layer, const std::vector<Student>& students,
           const std::filesystem::path& root, const DistillOptions& options,
           const DistillCallbacks& callbacks, const Communicator& ranks)
      : layer_(layer),
        students_(students),
        root_(root),
        options_(options),
        callbacks_(callbacks),
        ranks_(ranks),
        split_(layer.cache.rows()),
        trainer_(layer.cache, students, options, ranks) {}

  /// False if it was asked to stop first.
  bool run() {
    Index step = layer_.folder.restore(trainer_.experts, trainer_.optimizer).step;
    ranks_.barrier();
    const bool writes = ranks_.rank() == 0;
    if (writes) log_ = layer_.folder.start(step);
    if (step > 0) callbacks_.on_note(concat(layer_.label(), ": resuming after step ", step));
    if (trainer_.damped()) {
      callbacks_.on_note(layer_.label() +
                         ": its huge tokens are unlike each other, so the generators are held "
                         "back; --normalize suits this cache better");
    }
    trainer_.seek(step);
    callbacks_.on_start(layer_.label(), step, options_.steps);
    while (step < options_.steps) {
      const StepReport report = trainer_.step(callbacks_.should_stop());
      ++step;
      if (writes) log_step(step, report);
      callbacks_.on_step(step, report.loss);
      if (step == options_.steps) break;
      if (writes && !report.skipped && (report.stop || layer_.folder.due(step))) {
        layer_.folder.save(trainer_.experts, trainer_.optimizer, step);
      }
      if (report.stop) return false;
    }
    if (writes) finish();
    return true;
  }

 private:
  void log_step(Index step, const StepReport& report) {
    const auto every = [&](Index period) { return step % period == 0 || step == options_.steps; };
    if (report.skipped) {
      log_.write({{"event", "skipped"}, {"step", step}});
      callbacks_.on_note(
          concat(layer_.label(), ": skipped step ", step, ", whose gradient is not finite"));
    }
    if (step == 1 || every(ceil_div(options_.steps, 300))) {
      log_.write({{"event", "train"},
                  {"step", step},
                  {"loss", report.loss},
                  {"gradient_norm", report.gradient_norm},
                  {"lr", trainer_.optimizer.lr()}});
    }
    if (every(std::max<Index>(options_.steps / 15, 10))) {
      const std::vector<Index> rows = split_.held_out_rows(1024);
      Record record{{"event", "held_out"}, {"step", step}};
      for (std::size_t i = 0; i < students_.size(); ++i) {
        record[students_[i].name] = record_of(trainer_.errors(i, rows));
      }
      log_.write(record);
    }
  }

  void finish() {
    const Cache& cache = layer_.cache;
    const Scaling scaling = trainer_.scaling();
    const std::vector<Index> held_out = split_.held_out_rows();
    Record result{
        {"held_out_rows", split_.held_out_ranges()}, {"rows", cache.rows()}, {"d", cache.width()}};
    trainer_.fold_scales();
    save_students(held_out, result);

    result["identity"] = record_of(measure_errors(
        cache, held_out, [](const Tokens& tokens) { return std::vector<float>(tokens.x.size()); }));
    const std::vector<Index> rows =
        split_.training_rows(linear_map_rows(cache.width(), total_parameters(students_), options_));
    const LinearMap linear = LinearMap::fit<B>(cache, scaling, rows);
    result["linear"] = record_of(measure_errors(
        cache, held_out, [&](const Tokens& tokens) { return linear.change(tokens); }));
    result["linear"].update(
        {{"parameters", (cache.width() + 1) * cache.width()}, {"fitted_rows", rows.size()}});
    if (options_.baseline) save(file_of("linear"), linear.as_expert());

    result["settings"] = layer_.folder.settings();
    layer_report({layer_.name, log_.records(), result}).write(layer_.folder.path() / "report.html");
    layer_.folder.finish(log_, result);
  }

  /// Of several sizes, the one with the least median error is also "the" expert.
  void save_students(const std::vector<Index>& held_out, Record& result) const {
    std::vector<Errors> errors;
    std::size_t best = 0;
    for (std::size_t i = 0; i < students_.size(); ++i) {
      errors.push_back(trainer_.errors(i, held_out));
      if (!students_[i].dense && errors[i].median < errors[best].median) best = i;
    }
    require(!std::isnan(errors[best].pooled), layer_.label(),
            ": training diverged, and the expert's output is not finite. Try a lower --lr");
    const auto keep = [&](const std::string& name, std::size_t i) {
      save(file_of(name), trainer_.experts[i]);
      return record_of(errors[i], students_[i]);
    };
    result["expert"] = keep("expert", best);
    if (options_.baseline) result["dense"] = keep("dense", best + 1);
    if (students_.front().name == "expert") return;
    for (std::size_t i = 0; i < students_.size(); ++i) {
      result["sweep"][students_[i].name] = keep(students_[i].name, i);
    }
  }

  /// Each other model has a folder laid out like the root, so that it can be spliced in as it is.
  std::filesystem::path file_of(const std::string& model) const {
    const auto folder = layer_path(model == "expert" ? root_ : root_ / model, layer_.name);
    make_folder(folder);
    return folder / "expert.safetensors";
  }

  const LayerJob& layer_;
  const std::vector<Student>& students_;
  const std::filesystem::path& root_;
  const DistillOptions& options_;
  const DistillCallbacks& callbacks_;
  const Communicator& ranks_;
  Split split_;
  Trainer<B, T> trainer_;
  MetricsLog log_;
};

}  // namespace hyperexpert::detail
