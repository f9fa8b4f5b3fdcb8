#pragma once

// One layer, from its cache to its files.

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/distill/experts_folder.hpp"
#include "hyperexpert/distill/linear_expert.hpp"
#include "hyperexpert/distill/scaled_students.hpp"
#include "hyperexpert/distill/students.hpp"

namespace hyperexpert::detail {

/// A layer that this process works on.
struct LayerJob {
  std::size_t index;  // among the job's layers
  std::string name;
  Cache cache;
  RunFolder folder;

  std::string label() const { return name.empty() ? "expert" : name; }
};

/// A layer's candidates, ready to train. Every rank builds the same weights from the seed.
template <class B, class T>
struct LayerStudents {
  using Students = SideBySide<ScaledExpert<B, T>, DenseMlp<B, T>>;

  Scaling scaling;
  double damping;  // the generated term grows as x³ and the base as x: this keeps them level
  std::vector<std::string> names;
  Students students;
  Fitting<B, T, Students> fitting;

  LayerStudents(const Cache& cache, const std::vector<Candidate>& candidates,
                const DistillOptions& options)
      : scaling(cache),
        damping(options.normalize ? 1 : 1 / scaling.outlier_gap),
        students(fresh(candidates, options)),
        fitting(students, cache, scaling, recipe(candidates, damping, options), names) {}

 private:
  Students fresh(const std::vector<Candidate>& candidates, const DistillOptions& options) {
    Students all;
    for (const auto& [name, sizes, dense] : candidates) {
      names.push_back(name);
      Rng rng(options.seed);
      if (dense || options.base_only) {
        all.models.emplace_back(DenseMlp<B, T>(sizes.d, sizes.b, sizes.normalize, rng));
        continue;
      }
      ScaledExpert<B, T> student(sizes, rng);
      scale_weights(student.expert.g_u.weight.value(),
                    static_cast<float>(damping) * generator_shrink(sizes));
      all.models.emplace_back(std::move(student));
    }
    return all;
  }
};

/// Takes one step and keeps nothing, to fail now if memory is short.
template <class B, class T>
void rehearse(const Cache& cache, const std::vector<Candidate>& candidates,
              const DistillOptions& options, const Communicator& ranks) {
  LayerStudents<B, T>(cache, candidates, options)
      .fitting.run({.callbacks = {.should_stop = [] { return true; }}, .ranks = ranks});
}

/// `root` is the whole job's folder. False if it was asked to stop first.
template <class B, class T>
bool distill_layer(const LayerJob& layer, const std::vector<Candidate>& candidates,
                   const std::filesystem::path& root, const DistillOptions& options,
                   const DistillCallbacks& callbacks, const Communicator& ranks) {
  std::optional<FolderLock> lock;  // against a run whose `out` is this layer's folder
  if (!layer.name.empty() && ranks.rank() == 0) lock.emplace(layer.folder.path());
  LayerStudents<B, T> run(layer.cache, candidates, options);
  if (run.damping < 1) {
    callbacks.on_note(layer.label() +
                      ": its huge tokens are unlike each other, so the generators are held "
                      "back; `normalize` suits this cache better");
  }
  auto log = run.fitting.run({layer.label(), &layer.folder, callbacks, ranks});
  if (!log || ranks.rank() > 0) return log.has_value();

  // Of several sizes, the one with the least median error is also "the" expert.
  const std::vector<Errors> errors = run.fitting.errors();
  std::size_t best = 0;
  for (std::size_t i = 0; i < errors.size(); ++i) {
    require(std::isfinite(errors[i].rel_mse), layer.label(), ": training diverged, and the ",
            candidates[i].name, "'s output is not finite. Try a lower `lr`");
    if (!candidates[i].dense && errors[i].median < errors[best].median) best = i;
  }
  const auto keep = [&](const std::string& name, std::size_t i) {
    std::visit(
        [&](const auto& student) {
          save(model_file(root, name, layer.name), student.expert, layer.cache.provenance());
        },
        run.students.models[i]);
    Record record = errors[i];
    record["parameters"] = candidates[i].parameters();
    const Sizes& sizes = candidates[i].sizes;
    if (!candidates[i].dense) record.update({{"c", sizes.c}, {"r", sizes.r}});
    record["b"] = sizes.b;
    return record;
  };
  Record figures{{"expert", keep("expert", best)}};
  if (options.baseline) figures["dense"] = keep("dense", best + 1);
  for (std::size_t i = 0; i < candidates.size() && candidates[0].name != "expert"; ++i)
    figures["sweep"][candidates[i].name] = keep(candidates[i].name, i);
  run.fitting.finish(layer.folder, *log, figures, layer.name, [&](const LinearMap<B>& linear) {
    if (!options.baseline) return;
    save(model_file(root, "linear", layer.name), as_expert(linear), layer.cache.provenance());
  });
  return true;
}

}  // namespace hyperexpert::detail
