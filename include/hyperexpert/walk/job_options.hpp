#pragma once

// What the jobs that turn one model's folder into another have in common.

#include <functional>
#include <optional>
#include <string>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/walk/model_result.hpp"

namespace hyperexpert {

/// What a job throws when `should_stop` has ended it. The same call goes on from there.
class Stopped : public Error {
 public:
  Stopped() : Error("stopped on request; the same command goes on from here") {}
};

struct JobCallbacks {
  /// Sentences for the user: the plan before any work, and then each layer's result.
  std::function<void(const std::string& text)> on_note = [](auto&&...) {};
  /// What is being done, and the share of this call's work that is done, from 0 to 1.
  std::function<void(const std::string& stage, double share)> on_progress = [](auto&&...) {};
  std::function<bool()> should_stop = [] { return false; };
};

/// None of these changes the weights.
struct JobOptions {
  bool overwrite = false;          // replace a run of other settings; one of the same resumes
  Index checkpoint_every = 1000;   // steps, within a layer; 0: only when the job is stopped
  std::optional<double> memory{};  // WalkOptions::memory
  /// The names and texts of more files for the folder, such as a card.
  std::function<Metadata(const ModelResult&)> more_files{};
  Record more_config = Record::object();  // entries for its config.json
};

}  // namespace hyperexpert
