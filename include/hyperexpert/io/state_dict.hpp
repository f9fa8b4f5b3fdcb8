#pragma once

// A module as files see it: named tensors, with no back end or scalar type in their C++ types.

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "hyperexpert/autodiff/module.hpp"
#include "hyperexpert/core/any_tensor.hpp"
#include "hyperexpert/io/stored_type.hpp"

namespace hyperexpert::detail {

/// A tensor and all its names. A file keeps the first. One with no `write` is made when it is
/// saved, and is not needed on loading, but a file's must equal one that `is_fixed`.
struct Slot {
  std::vector<std::string> names;
  AnyTensor tensor;
  bool is_fixed = false;
  enum class Role : std::uint8_t { buffer, frozen, trained, adapter } role = Role::buffer;
};

inline AnyTensor causal_mask(const CausalMask& mask) {
  return {mask.dtype, {1, 1, mask.size, mask.size}, [mask](void* to, Index first, Index count) {
            std::vector<float> values;
            for (Index i = first; i < first + count; ++i)
              values.push_back(i % mask.size <= i / mask.size ? 1 : 0);
            convert_stored(mask.dtype, to, Stored::f32, values.data(), count);
          }};
}

class StateDict {
 public:
  std::vector<Slot> slots;
  std::vector<std::pair<std::string, DropoutStream*>> streams;
  Metadata metadata;
  std::set<std::string> left_out;  // by without_base()

  template <class M>
  explicit StateDict(const M& module) {
    for_each_leaf(module,
                  [this](const Path& path, const auto& leaf) { this->add(path.str(), leaf); });
    if constexpr (requires { module.metadata(); }) metadata = module.metadata();
    if constexpr (requires { module.file_metadata(); }) metadata.merge(module.file_metadata());
  }

  void add(const std::string& name, AnyTensor tensor) {
    slots.push_back({{name}, std::move(tensor)});
  }

  /// With adapters, only what training changes: the rest is in the model's own folder.
  HX_COLD StateDict without_base() && {
    const auto has = [this](Slot::Role role) {
      return std::any_of(slots.begin(), slots.end(),
                         [=](const Slot& slot) { return slot.role == role; });
    };
    if (!has(Slot::Role::adapter)) return std::move(*this);
    const bool keeps_buffers = has(Slot::Role::trained);
    std::erase_if(slots, [&](const Slot& slot) {
      if (slot.role == Slot::Role::frozen) left_out.insert(slot.names.begin(), slot.names.end());
      return slot.role == Slot::Role::frozen || (slot.role == Slot::Role::buffer && !keeps_buffers);
    });
    slot_of_.clear();
    return std::move(*this);
  }

 private:
  template <class B, class T>
  void add(const std::string& name, const Parameter<B, T>& parameter) {
    names_of(parameter).push_back(name);
  }

  template <class B, class T>
  void add(const std::string& name, const Tied<B, T>& tied) {
    auto& names = names_of(tied.parameter);
    names.insert(names.begin(), name);
  }

  void add(const std::string& name, const CausalMask& mask) { add(name, causal_mask(mask)); }

  void add(const std::string& name, const DropoutStream& stream) {
    streams.emplace_back(name, &const_cast<DropoutStream&>(stream));  // its owner keeps it mutable
  }

  template <class B, class T>
  std::vector<std::string>& names_of(const Parameter<B, T>& parameter) {
    const auto [place, is_new] = slot_of_.emplace(parameter.identity(), slots.size());
    if (is_new && parameter.is_int8()) {
      slots.push_back(
          {{}, {dtype_of<T>, parameter.shape(), int8_matrix(parameter)->original()}, true});
    } else if (is_new) {
      AnyTensor value(parameter.value());
      value.write = [parameter, write = value.write](const void* from, Index first, Index count) {
        ++load_count(parameter);
        write(from, first, count);
      };
      slots.push_back({{}, std::move(value)});
    }
    Slot& slot = slots[place->second];
    slot.role = parameter.frozen() ? Slot::Role::frozen : Slot::Role::trained;
    if (is_adapter(parameter)) slot.role = Slot::Role::adapter;
    return slot.names;
  }

  std::map<const void*, std::size_t> slot_of_;
};

}  // namespace hyperexpert::detail
