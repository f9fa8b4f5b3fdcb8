#pragma once

// Filling a module from files, with its matrices rounded to 8 bits as they are read.

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "hyperexpert/io/weights.hpp"

namespace hyperexpert {

/// How a model's matrices are held: in its scalar type, or frozen in groups of 32 int8 values with
/// one scale.
enum class Weights : std::uint8_t { stored, int8 };

namespace detail {

/// What chooses among experts is small, and a token that it sends elsewhere costs much.
inline bool is_rounded(Weights weights, std::string_view name, const Shape& shape) {
  return weights == Weights::int8 && shape.rank() == 2 && shape.size() > 0 &&
         name != "router.weight" && name != "base_gate.weight";
}

/// Replaces each matrix that is to be rounded by source_of(name), which stays open for saving.
template <class B, class T, class M, class SourceOf>
void round_matrices(const M& module, Weights weights, const SourceOf& source_of) {
  if (weights == Weights::stored) return;
  for_each_parameter(module, [&](std::string_view name, const Parameter<B, T>& parameter) {
    if (!is_rounded(weights, name, parameter.shape())) return;
    const AnyTensor original = read_as(source_of(std::string(name)), dtype_of<T>);
    hold_in_int8(parameter, nullptr);  // first, so that the matrix can take the same memory
    hold_in_int8(parameter, std::make_shared<Int8Matrix<B, T>>(parameter.shape(), original.read));
  });
}

/// Fills each slot of the module's state dict from source_of(slot, its number).
template <class B, class T, class M, class SourceOf>
void fill_module(const M& module, Weights weights, const SourceOf& source_of) {
  std::map<std::string, const StoredTensor*> rounded;
  for (std::size_t i = 0; const Slot& slot : StateDict(module).slots) {
    const StoredTensor* source = source_of(slot, i++);
    if (is_rounded(weights, slot.names.front(), slot.tensor.shape)) {
      rounded[slot.names.front()] = source;
    } else {
      fill(slot, source);
    }
  }
  round_matrices<B, T>(module, weights, [&](const std::string& name) { return *rounded.at(name); });
}

}  // namespace detail
}  // namespace hyperexpert
