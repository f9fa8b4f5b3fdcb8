#pragma once

// One layer, from its cache to its files.

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/distill/experts_folder.hpp"
#include "hyperexpert/distill/linear_expert.hpp"
#include "hyperexpert/distill/recipe.hpp"
#include "hyperexpert/distill/scaled_students.hpp"

namespace hyperexpert::detail {

/// A layer that this process works on.
struct LayerJob {
  std::size_t index;  // among the job's layers
  std::string name;
  Cache cache;
  RunFolder folder;

  std::string label() const { return name.empty() ? "expert" : name; }
};

/// The generated term grows as x³ and the base as x: this factor keeps them level.
inline double damping_of(const Scaling& scaling, const DistillOptions& options) {
  return options.normalize ? 1 : 1 / scaling.outlier_gap;
}

template <class B, class T>
ScaledExpert<B, T> fresh_expert(const Sizes& sizes, double damping, Rng& rng) {
  ScaledExpert<B, T> student(sizes, rng);
  scale_weights(student.expert.g_u.weight.value(),
                static_cast<float>(damping) * generator_shrink(sizes));
  return student;
}

/// A layer's candidates, ready to train. Every rank builds the same weights from the seed.
template <class B, class T>
struct LayerStudents {
  using Students = SideBySide<ScaledExpert<B, T>, DenseMlp<B, T>>;

  Scaling scaling;
  double damping;
  std::vector<std::string> names;
  Students students;
  Fitting<B, T, Students> fitting;

  LayerStudents(const Cache& cache, const std::vector<Candidate>& candidates,
                const DistillOptions& options)
      : scaling(cache),
        damping(damping_of(scaling, options)),
        students(fresh(candidates, options)),
        fitting(students, cache, scaling, recipe(candidates, damping, options), names) {}

 private:
  Students fresh(const std::vector<Candidate>& candidates, const DistillOptions& options) {
    Students all;
    for (const Candidate& candidate : candidates) {
      const Sizes& sizes = candidate.sizes;
      names.push_back(candidate.name);
      Rng rng(options.seed);
      if (candidate.role == Role::plain_mlp ||
          (candidate.role == Role::expert && options.base_only)) {
        all.models.emplace_back(DenseMlp<B, T>(sizes.d, sizes.b, sizes.normalize, rng));
        continue;
      }
      all.models.emplace_back(fresh_expert<B, T>(sizes, damping, rng));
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

/// How many codes none of the held-out tokens chooses.
template <class B, class T>
Index unused_codes(const GemmaHyperExpert<B, T>& expert, const Cache& cache) {
  std::vector<bool> used(static_cast<std::size_t>(expert.options().c));
  const auto mark = [&](const Tokens& tokens, std::size_t /*first*/) {
    const Tensor<B, float> x({tokens.rows, tokens.width}, tokens.x);
    const std::vector<T> codes = expert.chosen_codes(cast<T>(x)).to_vector();
    for (std::size_t i = 0; i < codes.size(); ++i) {
      if (widen(codes[i]) != 0) used[i % used.size()] = true;
    }
  };
  CacheReader(cache).for_each_piece(Split(cache.rows()).held_out_rows(), 256, mark);
  return std::count(used.begin(), used.end(), false);
}

/// A trained candidate's entry in the result.
template <class B, class T>
Record figures_of(const Candidate& candidate, const GemmaHyperExpert<B, T>& model,
                  const Errors& errors, const Cache& cache) {
  const Sizes& sizes = candidate.sizes;
  Record record = errors;
  record["parameters"] = candidate.parameters();
  if (candidate.role != Role::expert) {
    const bool gated = candidate.role == Role::gated_mlp;
    record.update({{"b", gated ? sizes.c : sizes.b}, {"kind", gated ? "gated" : "plain"}});
    return record;
  }
  record.update({{"c", sizes.c}, {"r", sizes.r}, {"b", sizes.b}});
  if (sizes.form == GeneratorForm::gated) record["form"] = to_string(sizes.form);
  if (sizes.top_k > 0) {
    record.update({{"top_k", sizes.top_k},
                   {"parameters_per_token", params_per_token(sizes)},
                   {"unused_codes", unused_codes(model, cache)}});
  }
  return record;
}

/// Those that the run goes on with. A checkpoint of release 0.1 holds no gated MLPs, and its
/// plain ones end at the rates that they began with.
inline std::vector<Candidate> resumable(std::vector<Candidate> candidates, const RunFolder& folder,
                                        const RunOptions& run) {
  if (run.resume && exists(folder.checkpoint()) &&
      !Safetensors(folder.checkpoint()).contains(concat(candidates.size() - 1, ".enc.weight"))) {
    std::erase_if(candidates, [](const Candidate& one) { return one.role == Role::gated_mlp; });
    for (Candidate& candidate : candidates) candidate.at_expert_rates = true;
  }
  return candidates;
}

/// `root` is the whole job's folder. False if it was asked to stop first.
template <class B, class T>
bool distill_layer(const LayerJob& layer, const std::vector<Candidate>& planned,
                   const std::filesystem::path& root, const DistillOptions& options,
                   const DistillCallbacks& callbacks, const Communicator& ranks) {
  std::optional<FolderLock> lock;  // against a run whose `out` is this layer's folder
  if (!layer.name.empty() && ranks.rank() == 0) lock.emplace(layer.folder.path());
  const std::vector<Candidate> candidates = resumable(planned, layer.folder, options.run);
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
    if (candidates[i].role == Role::gated_mlp) continue;  // if it diverged, it is not kept
    require(std::isfinite(errors[i].rel_mse), layer.label(), ": training diverged, and the ",
            candidates[i].name, "'s output is not finite. Try a lower `lr`");
    if (candidates[i].role == Role::expert && errors[i].median < errors[best].median) best = i;
  }
  const auto keep = [&](const std::string& name, std::size_t i) {
    const auto& model = std::visit([](const auto& student) -> auto& { return student.expert; },
                                   run.students.models[i]);
    save(model_file(root, name, layer.name), model, layer.cache.provenance());
    return figures_of(candidates[i], model, errors[i], layer.cache);
  };
  // Of an expert's two dense MLPs, the plain one comes right after it, and the better one is kept.
  const auto keep_dense = [&](const std::string& name, std::size_t expert) {
    std::size_t better = expert + 1;
    Record medians{{"plain", errors[better].median}};
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      if (candidates[i].role != Role::gated_mlp || candidates[i].expert != expert) continue;
      medians["gated"] = errors[i].median;
      if (std::isfinite(errors[i].rel_mse) && errors[i].median < errors[better].median) better = i;
    }
    Record record = keep(name, better);
    record["median_by_kind"] = medians;
    return record;
  };
  Record figures{{"expert", keep("expert", best)}};
  if (options.baseline) figures["dense"] = keep_dense("dense", best);
  for (std::size_t i = 0; i < candidates.size() && candidates[0].name != "expert"; ++i) {
    const Candidate& one = candidates[i];
    if (one.role == Role::expert) figures["sweep"][one.name] = keep(one.name, i);
    if (one.role == Role::plain_mlp) figures["sweep"][one.name] = keep_dense(one.name, one.expert);
  }
  run.fitting.finish(layer.folder, *log, figures, layer.name, [&](const LinearMap<B>& linear) {
    if (!options.baseline) return;
    save(model_file(root, "linear", layer.name), as_expert(linear), layer.cache.provenance());
  });
  return true;
}

}  // namespace hyperexpert::detail
