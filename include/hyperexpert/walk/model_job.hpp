#pragma once

// From one model's folder to another's: plan, survey, fit and write a layer at a time, and measure.
// The finished layers' shards and the walk's pieces are the checkpoint.

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "hyperexpert/io/npy.hpp"
#include "hyperexpert/walk/gpu_memory.hpp"
#include "hyperexpert/walk/job_folder.hpp"
#include "hyperexpert/walk/job_options.hpp"
#include "hyperexpert/walk/job_sizes.hpp"
#include "hyperexpert/walk/layer_shards.hpp"
#include "hyperexpert/walk/walk.hpp"

namespace hyperexpert::detail {

/// Of the config, and of every byte of the weights.
HX_COLD std::string fingerprint_of(const ModelFolder& folder) {
  std::map<std::string, const InputFile*> files;
  for (const std::string& name : folder.weights.names()) {
    const InputFile* file = stored(folder.weights, name).file.get();
    files.emplace(file->name(), file);
  }
  std::string all = folder.config.whole().json().dump();
  for (const auto& entry : files) all += Fingerprint("", *entry.second).text();
  return Fingerprint("", all).text();
}

/// Of several ranks, each fits its own layers, on the teacher's stream alone.
template <class B, class T>
class ModelJob {
 public:
  /// Reads headers, and writes nothing. No `layers` is all of them.
  ModelJob(const char* program, LayerSource<B, T> teacher, JobText text,
           const std::filesystem::path& out, const std::vector<Index>& layers, JobOptions options,
           JobCallbacks callbacks, Communicator world = {})
      : program_(program),
        teacher_(std::move(teacher)),
        text_(std::move(text)),
        options_(std::move(options)),
        callbacks_(std::move(callbacks)),
        world_(std::move(world)),
        folder_(out, program),
        shards_(teacher_.folder(), out),
        sizes_(*teacher_.folder(), teacher_.options(), layers, text_.shape, sizeof(T), B::is_host,
               world_.size()) {
    require(options_.checkpoint_every >= 0, "`checkpoint_every` must not be negative, but is ",
            options_.checkpoint_every);
    for (const Index layer : layers) teacher_.require_layer("`layers`", layer);
    if (world_.rank() == 0) folder_.require_ours();
  }

  const LayerSource<B, T>& teacher() const { return teacher_; }
  const JobSizes& sizes() const { return sizes_; }
  std::filesystem::path work() const { return folder_.work(); }

  /// Counts work as done, and throws if the job is to stop.
  void advance(const std::string& stage, double multiply_adds) {
    show(stage, multiply_adds);
    if (callbacks_.should_stop()) throw Stopped();
  }

  ModelResult run(const Method& method) {
    const bool leads = world_.rank() == 0;
    const int neighbours = world_.node().size();
    if (leads && !folder_.result()) plan(method, neighbours).template require_room<B>(path());
    std::optional<FolderLock> lock;
    if (leads) lock.emplace(path());
    together([&] { leads ? folder_.open(settings(method), options_.overwrite) : void(); });
    if (const std::optional<ModelResult> result = folder_.result()) {
      callbacks_.on_note(path().string() + ": finished earlier");
      return *result;
    }

    const JobPlan planned = plan(method, neighbours);
    if (leads) planned.require_room<B>(path());
    callbacks_.on_note(planned.describe<B>(path(), product_rate<B, T>(width())));
    const Index left = std::ssize(unfinished(false));
    if (left < std::ssize(sizes_.chosen))
      callbacks_.on_note(
          concat("resuming, with ", left, " of ", sizes_.chosen.size(), " layers left"));
    if (world_.size() > 1)
      callbacks_.on_note("the ranks fit layers side by side, each on the teacher's own inputs");
    all_work_ = planned.multiply_adds;
    world_.barrier();  // before any rank finishes a layer

    WalkText text = made_text();
    if (method.needs_openings) text.add_openings();
    Sensitivities sensitivities;
    if (left > 0) sensitivities = survey(method, text);
    std::optional<Walk<B, T>> walk;
    const WalkOptions options{
        planned.streams_in_memory ? HUGE_VAL : 0, work() / concat("rank_", world_.rank()), true,
        [&](Index layer, Index tokens) {
          advance(layer < teacher_.depth() ? concat("layer ", layer, ", running") : "measuring",
                  static_cast<double>(tokens) * sizes_.walk_work(method, layer));
        }};
    walk.emplace(teacher_, world_.size() > 1 ? WalkText{text.training, {}, text.openings} : text,
                 options);
    together([&] { fit_layers(method, *walk, std::move(sensitivities)); });
    together([&] {
      if (!leads) return;
      if (world_.size() > 1) {
        walk.emplace(teacher_, WalkText{.held_out = text.held_out},
                     WalkOptions{.memory = HUGE_VAL, .on_piece = options.on_piece});
        for (const Index layer : sizes_.chosen) put_finished(*walk, layer);
      }
      finish(walk->finish());
    });
    callbacks_.on_progress("done", 1);
    return *folder_.result();
  }

 private:
  const std::filesystem::path& path() const { return folder_.path(); }
  Index width() const { return teacher_.options().n_embd; }

  void show(const std::string& stage, double multiply_adds) {
    done_work_ += multiply_adds;
    callbacks_.on_progress(stage, all_work_ > 0 ? std::min(done_work_ / all_work_, 0.999) : 0);
  }

  /// Waits for all ranks. If one is stopped, all are.
  void together(const std::function<void()>& part) const {
    bool stopped = false;
    try {
      part();
    } catch (const Stopped&) {
      stopped = true;
    }
    if (world_.any(stopped)) throw Stopped();
  }

  Metadata settings(const Method& method) {
    Metadata all = method.settings;
    advance("reading the teacher", 0);
    all["teacher"] = fingerprint_of(*teacher_.folder());
    all["text"] = text_.name;
    all["survey_tokens"] = std::to_string(method.survey_tokens);
    all["--layers"] = spell({sizes_.chosen.begin(), sizes_.chosen.end()});
    all["--dtype"] = stored_type(dtype_of<T>).safetensors;
    all["order"] = world_.size() > 1 ? "side by side, on several ranks" : "one after another";
    return all;
  }

  std::vector<Index> unfinished(bool own) const {
    std::vector<Index> found;
    for (int place = 0; const Index layer : sizes_.chosen) {
      const bool is_own = place++ % world_.size() == world_.rank();
      if ((is_own || !own) && !shards_.has(layer)) found.push_back(layer);
    }
    return found;
  }

  JobPlan plan(const Method& method, int neighbours) const {
    JobPlan planned =
        sizes_.plan(method, text_.cost,
                    {.own_layers = unfinished(true),
                     .needs_text = !exists(work() / text_name),
                     .needs_survey = !unfinished(false).empty() && !exists(work() / survey_name),
                     .written_bytes = shards_.written_bytes()},
                    options_.memory, neighbours);
    if constexpr (!B::is_host) {
      planned.device_memory = std::max(
          planned.device_memory, gpu_memory<B, T>(sizes_, teacher_.options(), text_.shape, method));
    }
    return planned;
  }

  WalkText made_text() {
    if (text_.cost.multiply_adds == 0) return checked(text_.make());
    const std::filesystem::path file = work() / text_name;
    together([&] {
      if (world_.rank() > 0 || exists(file)) return;
      save_npy(file, text_.make());
    });
    return checked(Npy(file).read<EigenCpu, std::int32_t>());
  }

  WalkText checked(const HostIds& ids) const {
    require_text(program_, ids, teacher_.options());
    return WalkText::split(ids);
  }

  /// The chosen layers'. The first rank measures them, unless it has done so before.
  Sensitivities survey(const Method& method, const WalkText& text) {
    const std::filesystem::path file = work() / survey_name;
    const HostIds sample = text.sample(method.survey_tokens);
    Sensitivities all(sizes_.layers.size());
    together([&] {
      if (world_.rank() > 0) return;
      if (exists(file)) {
        const Safetensors kept(file);
        for (const Index layer : sizes_.chosen)
          all[layer] = kept.read<EigenCpu, float>(std::to_string(layer));
        return;
      }
      Rng rng(method.seed);
      const Sensitivities found = sensitivities(
          teacher_, sample, rng, *sizes_.chosen.begin(), [&](Index layer, Index tokens) {
            advance("surveying", static_cast<double>(tokens) * sizes_.teacher_work(layer));
          });
      SafetensorsWriter writer;
      for (const Index layer : sizes_.chosen)
        writer.add(std::to_string(layer), all[layer] = found[layer]);
      if (sizes_.keeps_sensitivities()) writer.write(file);
    });
    for (const Index layer : sizes_.chosen) {
      if (world_.rank() > 0) all[layer] = Tensor<EigenCpu, float>({width(), width()});
      world_.broadcast(all[layer].mutable_span());
    }
    method.prepare(sample, all);
    return all;
  }

  void fit_layers(const Method& method, Walk<B, T>& walk, Sensitivities sensitivities) {
    const std::vector<Index> own = unfinished(true);
    if (!own.empty() && walk.has_left(own.front())) walk.rewind();
    for (const Index layer : sizes_.chosen) {
      const bool is_left = std::count(own.begin(), own.end(), layer) > 0;
      if (is_left) fit_layer(method, layer, walk.advance_to(layer), sensitivities[layer]);
      if (!sensitivities.empty()) sensitivities[layer] = {};
      if (world_.size() > 1) continue;
      remove_all(work_of(layer));  // which a kill may have left
      is_left ? walk.replace(finished_layer(layer)) : put_finished(walk, layer);
    }
  }

  std::filesystem::path work_of(Index layer) const { return work() / concat("layer_", layer); }

  void fit_layer(const Method& method, Index layer, const Cache& cache,
                 const Tensor<EigenCpu, float>& sensitivity) {
    const std::string stage = concat("layer ", layer, ", fitting");
    const double before = done_work_;
    const double work = method.students.at(layer).fitting.multiply_adds;
    double step_work = 0;
    const TrainCallbacks callbacks{
        .on_start =
            [&](const std::string& /*label*/, Index step, Index steps) {
              step_work = work / static_cast<double>(steps);
              show(stage, static_cast<double>(step) * step_work);
            },
        .on_step = [&](Index /*step*/, double /*loss*/) { show(stage, step_work); },
        .on_note = callbacks_.on_note,
        .should_stop = callbacks_.should_stop};
    std::optional<FittedLayer> fitted =
        method.fit(layer, cache, sensitivity, work_of(layer), callbacks);
    if (!fitted) throw Stopped();
    fitted->result.layer = layer;
    fitted->result.teacher_parameters = sizes_.of(layer).block_parameters;
    shards_.write(layer, std::move(fitted->block), fitted->result, method.has_even_widths);
    remove_all(work_of(layer));
    done_work_ = before + work;
    callbacks_.on_note(summary_of(fitted->result));
  }

  /// As its shard has it, so that later layers meet its rounding, in a resumed run as in any other.
  std::shared_ptr<const DecoderLayer<B, T>> finished_layer(Index layer) const {
    return LayerSource<B, T>(shards_.open(layer)).layer(layer);
  }

  void put_finished(Walk<B, T>& walk, Index layer) const {
    if (walk.has_passed(layer)) return;
    walk.advance_to(layer);
    walk.replace(finished_layer(layer));
  }

  void finish(const HeldOutKl& kl) {
    const Index teacher = sizes_.model.parameters;
    ModelResult result{kl.students, kl.without, teacher, teacher, sizes_.training, sizes_.held_out};
    for (const Index layer : sizes_.chosen) {
      const LayerResult& own = result.layers.emplace_back(shards_.result(layer));
      result.parameters += own.parameters - own.teacher_parameters;
    }
    Metadata texts = options_.more_files ? options_.more_files(result) : Metadata{};
    texts["report.html"] = model_report(program_, result).html();
    texts[JobFolder::record_name] = folder_.record(result);
    const SavedFolder saved = shards_.finish(sizes_.chosen, texts, Json(options_.more_config),
                                             [&] { advance("writing", 0); });
    folder_.tidy();
    if (saved.left_behind.empty()) return;
    std::string names;
    for (const auto& name : saved.left_behind) names += (names.empty() ? "" : ", ") + name.string();
    callbacks_.on_note("left behind, as no part of this model: " + names);
  }

  static constexpr const char* text_name = "text.npy";
  static constexpr const char* survey_name = "sensitivities.safetensors";

  const char* program_;
  LayerSource<B, T> teacher_;
  JobText text_;
  JobOptions options_;
  JobCallbacks callbacks_;
  Communicator world_;
  JobFolder folder_;
  LayerShards shards_;
  JobSizes sizes_;
  double all_work_ = 0;
  double done_work_ = 0;
};

}  // namespace hyperexpert::detail
