#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <utility>

#include "hyperexpert/core/shape.hpp"

namespace hyperexpert {

/// Holds f(token), or f(sequence, token) for a batch. If f returns a bool, false ends that
/// sequence with this token.
class TokenCallback {
 public:
  TokenCallback() = default;
  TokenCallback(std::nullptr_t /*none*/) {}

  template <class F>
    requires std::invocable<F&, std::int32_t>
  TokenCallback(F f) {
    std::function<std::invoke_result_t<F&, std::int32_t>(std::int32_t)> own = std::move(f);
    if (own)
      hold([own](Index /*sequence*/, std::int32_t token) -> decltype(auto) { return own(token); });
  }

  template <class F>
    requires(!std::invocable<F&, std::int32_t> && std::invocable<F&, Index, std::int32_t>)
  TokenCallback(F f) {
    hold(std::move(f));
  }

  explicit operator bool() const { return static_cast<bool>(call_); }

  /// Whether the sequence goes on.
  bool notify(Index sequence, std::int32_t token) const { return !call_ || call_(sequence, token); }

 private:
  template <class F>
  void hold(F f) {
    call_ = [own = std::move(f)](Index sequence, std::int32_t token) mutable {
      if constexpr (std::same_as<std::invoke_result_t<F&, Index, std::int32_t>, bool>) {
        return own(sequence, token);
      } else {
        own(sequence, token);
        return true;
      }
    };
  }

  std::function<bool(Index, std::int32_t)> call_;
};

}  // namespace hyperexpert
