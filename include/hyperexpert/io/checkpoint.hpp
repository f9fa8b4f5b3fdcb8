#pragma once

// A checkpoint is a file of weights that also holds, under names that start with "training/", all
// that the next step depends on.

#include <charconv>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/io/weights.hpp"
#include "hyperexpert/optim/optimizer.hpp"

namespace hyperexpert {

/// The loop's own part of a checkpoint. Values may hold any bytes.
struct TrainingState {
  Index step = 0;
  Metadata settings{};  // what must be the same when the run resumes
  Metadata progress{};  // what the loop needs back: its place in the data, an Rng's state
};

namespace detail {

inline constexpr std::string_view settings_prefix = "settings/";
inline constexpr std::string_view progress_prefix = "progress/";

/// Metadata must be UTF-8, and a path or a sample need not be: bytes past ASCII become %xx.
inline std::string percent_encode(std::string_view bytes) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  for (const char letter : bytes) {
    const auto byte = static_cast<unsigned char>(letter);
    text += byte < 0x80 && letter != '%' ? std::string{letter}
                                         : std::string{'%', digits[byte / 16], digits[byte % 16]};
  }
  return text;
}

inline std::string percent_decode(std::string_view text) {
  std::string bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<unsigned char>(text[i]);
    if (byte == '%' && i + 2 < text.size()) {
      std::from_chars(&text[i + 1], &text[i + 1] + 2, byte, 16);
      i += 2;
    }
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

inline void put_section(Metadata& all, std::string_view prefix, const Metadata& section) {
  for (const auto& [key, value] : section)
    all[percent_encode(concat(prefix, key))] = percent_encode(value);
}

inline Metadata get_section(const Metadata& all, std::string_view prefix) {
  Metadata section;
  for (const auto& [key, value] : all) {
    if (key.starts_with(prefix))
      section[percent_decode(key.substr(prefix.size()))] = percent_decode(value);
  }
  return section;
}

/// Throws, naming every setting that differs.
inline void require_same_settings(const std::string& path, Metadata saved, const Metadata& now) {
  std::string differences;
  const auto note = [&](const std::string& key, const std::string& was, const std::string& is) {
    differences += concat(differences.empty() ? "" : "; ", key, " was ", was, ", but is now ", is);
  };
  for (const auto& [key, value] : now) {
    const auto old = saved.extract(key);
    if (!old || old.mapped() != value) note(key, old ? quote(old.mapped()) : "unset", quote(value));
  }
  for (const auto& [key, value] : saved) note(key, quote(value), "unset");
  require(differences.empty(), path, ": cannot resume with other settings: ", differences);
}

/// A 64-bit number on the host, as a tensor of rank 0.
inline AnyTensor host_number(DType dtype, void* number) {
  return {dtype,
          {},
          [number](void* to, Index /*first*/, Index /*count*/) { std::memcpy(to, number, 8); },
          [number](const void* from, Index /*first*/, Index /*count*/) {
            std::memcpy(number, from, 8);
          }};
}

class OptimizerSlots final : public OptimizerState {
 public:
  OptimizerSlots(StateDict& state, const Safetensors* source) : state_(&state), source_(source) {}

  void add(const std::string& name, const AnyTensor& tensor) override {
    if (!is_left_out(name)) state_->add(concat(training_prefix, "optimizer/", name), tensor);
  }
  void add(const std::string& name, Index* counter) override {
    add(name, host_number(DType::int64, counter));
  }

  /// Where the file has no such counter, all is wanted, so that the error names all that is
  /// missing.
  std::optional<Index> incoming(const std::string& name) const override {
    if (is_left_out(name)) return 0;
    if (source_ == nullptr) return {};
    const std::string key = concat(training_prefix, "optimizer/", name);
    Index count = 1;
    if (source_->contains(key) && source_->shape(key).rank() == 0)
      source_->read_rows(key, 0, 1, &count);
    return count;
  }

 private:
  bool is_left_out(const std::string& name) const {
    return state_->left_out.contains(name.substr(0, name.rfind('.')));
  }

  StateDict* state_;
  const Safetensors* source_;
};

/// The weights, and after them the rest. A stream's rank is left out: it belongs to the process.
inline StateDict with_training(StateDict state, Optimizer& optimizer, Index& step, double& lr,
                               const Safetensors* source = nullptr) {
  const auto add = [&](const std::string& name, const AnyTensor& tensor) {
    state.add(concat(training_prefix, name), tensor);
  };
  add("step", host_number(DType::int64, &step));
  add("lr", host_number(DType::fp64, &lr));
  for (const auto& [name, stream] : state.streams) {
    add("dropout/" + name + ".key", host_number(DType::int64, &stream->key));
    add("dropout/" + name + ".calls", host_number(DType::int64, &stream->calls));
  }
  OptimizerSlots slots(state, source);
  expose_state(optimizer, slots);
  return state;
}

inline void save_training(const std::filesystem::path& path, const StateDict& weights,
                          Optimizer& optimizer, const TrainingState& state) {
  Metadata sections;
  put_section(sections, settings_prefix, state.settings);
  put_section(sections, progress_prefix, state.progress);
  Index step = state.step;
  double lr = optimizer.lr();
  save_state(path, with_training(weights, optimizer, step, lr), sections);
}

inline TrainingState training_state(const Safetensors& file) {
  require_known_version(file);
  const std::string step = concat(training_prefix, "step");
  require(file.contains(step) && file.shape(step).rank() == 0, file.path(),
          ": this is not a checkpoint; weights alone are read with hx::load");
  TrainingState state{.settings = get_section(file.metadata(), settings_prefix),
                      .progress = get_section(file.metadata(), progress_prefix)};
  file.read_rows(step, 0, 1, &state.step);
  return state;
}

inline TrainingState load_training(const Safetensors& file, const StateDict& weights,
                                   Optimizer& optimizer, const Metadata& settings) {
  TrainingState state = training_state(file);
  require_same_settings(file.path(), state.settings, settings);
  Metadata options = weights.metadata;  // one that the file predates counts as the same
  for (auto& [key, value] : options) {
    if (file.metadata().contains(key)) value = file.metadata().at(key);
  }
  require_same_settings(file.path(), options, weights.metadata);

  double lr = 0;
  StateDict all = with_training(weights, optimizer, state.step, lr, &file);
  const auto sources = match(file, all.slots, false);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const DType dtype = all.slots[i].tensor.dtype;
    if (sources[i] == nullptr || sources[i]->is(dtype)) continue;
    fail(file.path(), ": cannot resume in another scalar type: ", sources[i]->label, " was ",
         sources[i]->type_name, ", but is now ", stored_type(dtype).safetensors);
  }
  file.read_rows(concat(training_prefix, "lr"), 0, 1, &lr);
  require_rate(file.path().c_str(), "lr", lr);

  for (std::size_t i = 0; i < sources.size(); ++i) {
    // New weights make the optimizer renew its master copies, which must not undo their loading.
    if (i == weights.slots.size()) all = with_training(weights, optimizer, state.step, lr, &file);
    fill(all.slots[i], sources[i]);
  }
  optimizer.set_lr(lr);
  return state;
}

}  // namespace detail

/// Writes the weights, the optimizer's master weights, moments, step counts and rate, the dropout
/// streams and the state. It replaces an earlier checkpoint only once it is complete and on disk.
/// Of a model with adapters, it leaves out what is frozen.
template <class M>
void save_checkpoint(const std::filesystem::path& path, const M& module, Optimizer& optimizer,
                     const TrainingState& state) {
  detail::save_training(path, detail::StateDict(module).without_base(), optimizer, state);
}

/// Restores all of that, so that training goes on to the same bits. If the settings, the model or
/// the optimizer differ from those saved, it throws and changes nothing.
template <class M>
TrainingState load_checkpoint(const std::filesystem::path& path, const M& module,
                              Optimizer& optimizer, const Metadata& settings = {}) {
  return detail::load_training(Safetensors(path), detail::StateDict(module).without_base(),
                               optimizer, settings);
}

/// A checkpoint's state alone, with no model.
inline TrainingState read_training_state(const std::filesystem::path& path) {
  return detail::training_state(Safetensors(path));
}

}  // namespace hyperexpert
