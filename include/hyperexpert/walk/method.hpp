#pragma once

// What a method tells the job that takes it through a model's folder.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/pretrained/earlier_save.hpp"
#include "hyperexpert/pretrained/saved_block.hpp"
#include "hyperexpert/train/steps.hpp"
#include "hyperexpert/walk/model_result.hpp"
#include "hyperexpert/walk/text.hpp"

namespace hyperexpert::detail {

/// By layer.
using Sensitivities = std::vector<Tensor<EigenCpu, float>>;

/// What a step of a job takes.
struct Cost {
  double memory = 0;  // bytes on the back end
  double multiply_adds = 0;
};

/// A job's text, which is made only once the job is known to fit.
struct JobText {
  Shape shape;
  std::string name;  // which changes if the ids do
  std::function<HostIds()> make;
  Cost cost{};

  static JobText of(const HostIds& ids) {
    const Fingerprint found(
        "", std::string_view{reinterpret_cast<const char*>(ids.data()), ids.bytes()});
    return {ids.shape(), concat(ids.shape(), ' ', found.text()), [ids] { return ids; }};
  }
};

struct PlannedStudent {
  Index parameters = 0;
  Cost fitting{};
  double token_work = 0;   // a token's multiply-adds through it
  double checkpoint = 0;   // bytes
  double kept_memory = 0;  // beside `fitting`, and on the back end until the process ends
};

struct FittedLayer {
  SavedBlock block;
  LayerResult result;
};

/// What sets one job apart from another.
struct Method {
  Metadata settings{};  // all of its options that the weights depend on
  std::map<Index, PlannedStudent> students{};
  Index survey_tokens = 0;
  std::uint64_t seed = 0;
  bool needs_openings = false;   // see WalkText::add_openings
  bool has_even_widths = false;  // which the config then takes
  /// Before the first layer is fitted, with the survey's text.
  std::function<void(const HostIds&, const Sensitivities&)> prepare = [](auto&&...) {};
  double preparing_work = 0;
  /// `work` is a folder for its checkpoint. None if it was stopped.
  std::function<std::optional<FittedLayer>(
      Index layer, const Cache&, const Tensor<EigenCpu, float>& sensitivity,
      const std::filesystem::path& work, const TrainCallbacks&)>
      fit{};
};

}  // namespace hyperexpert::detail
