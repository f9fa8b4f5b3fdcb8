#pragma once

// A module is any struct that names its members:
//
//   void visit(auto&& member) const { member("fc", fc); member("scale", scale); }
//
// A member is a Parameter, a Tensor (saved, but not trained), another module, or a std::optional or
// std::vector of those. This one visitor serves optimizers, files, clipping and MPI.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "hyperexpert/autodiff/parameter.hpp"

namespace hyperexpert {

/// What a file says about its tensors. A module may offer it, as `Metadata metadata() const`.
using Metadata = std::map<std::string, std::string>;

namespace detail {

// Three more kinds of member, which only files and checkpoints look at.

/// A second name for a parameter that is visited elsewhere. A file keeps this name alone.
template <class B, class T>
struct Tied {
  Parameter<B, T> parameter;
};

/// The [1, 1, size, size] lower triangle of ones that PyTorch's attention keeps in its state dict.
struct CausalMask {
  Index size;
  DType dtype;
};

/// What a dropout site's masks are a function of.
struct DropoutStream {
  std::uint64_t key = 0;
  std::uint64_t calls = 0;
  std::uint64_t rank = 0;
};

/// A member's place in the tree. Its dotted name is built only if someone asks for it.
struct Path {
  const Path* parent = nullptr;
  std::string_view name{};
  Index index = -1;

  HX_COLD std::string str() const {
    const std::string prefix = parent != nullptr ? parent->str() : "";
    const std::string own = index >= 0 ? std::to_string(index) : std::string(name);
    return prefix.empty() || own.empty() ? prefix + own : prefix + '.' + own;
  }
};

struct IgnoreMember {
  void operator()(std::string_view /*name*/, const auto& /*member*/) const {}
};

template <class X, template <class...> class Template>
inline constexpr bool is_instance = false;

template <template <class...> class Template, class... Arguments>
inline constexpr bool is_instance<Template<Arguments...>, Template> = true;

template <class M>
concept HasMembers = requires(M& module) { module.visit(IgnoreMember{}); };

/// leaf(path, member) for every member that is not itself a module or a container, in order.
template <class M, class Leaf>
HX_OUTLINE void for_each_leaf(M& member, const Leaf& leaf, const Path& path = {}) {
  using Plain = std::remove_const_t<M>;
  if constexpr (is_instance<Plain, std::optional>) {
    if (member) for_each_leaf(*member, leaf, path);
  } else if constexpr (is_instance<Plain, std::vector>) {
    Index index = 0;
    for (auto& item : member) for_each_leaf(item, leaf, {&path, {}, index++});
  } else if constexpr (HasMembers<M>) {
    member.visit(
        [&](std::string_view name, auto&& child) { for_each_leaf(child, leaf, {&path, name}); });
  } else {
    static_assert(is_instance<Plain, Parameter> || is_instance<Plain, Tensor> ||
                      is_instance<Plain, Tied> || std::same_as<Plain, CausalMask> ||
                      std::same_as<Plain, DropoutStream>,
                  "not a module: it needs `void visit(auto&& member) const`, which calls "
                  "member(\"name\", value) for each of its layers and parameters");
    leaf(path, member);
  }
}

/// f(path, parameter). A parameter that two layers share is met once, under its first name.
template <class M, class F>
void for_each_parameter_path(const M& module, const F& f) {
  // Identities are few and the list is reused, so a training step allocates nothing here.
  thread_local std::vector<const void*> spare;
  std::vector<const void*> seen = std::move(spare);
  seen.clear();
  for_each_leaf(module, [&]<class Leaf>(const Path& path, const Leaf& leaf) {
    if constexpr (is_instance<Leaf, Parameter>) {
      const auto place = std::lower_bound(seen.begin(), seen.end(), leaf.identity(), std::less<>{});
      if (place != seen.end() && *place == leaf.identity()) return;
      seen.insert(place, leaf.identity());
      Leaf handle = leaf;  // NOLINT(performance-unnecessary-copy-initialization): f may write
      f(path, handle);
    }
  });
  spare = std::move(seen);
}

}  // namespace detail

/// f(std::string_view name, Parameter<B, T>& parameter) for each parameter, once, with PyTorch's
/// dotted names.
template <class M, class F>
void for_each_parameter(const M& module, F&& f) {
  detail::for_each_parameter_path(module, [&](const detail::Path& path, auto& parameter) {
    const std::string name = path.str();
    f(std::string_view(name), parameter);
  });
}

/// The number of trained values.
template <class M>
Index count_parameters(const M& module) {
  Index count = 0;
  detail::for_each_parameter_path(module,
                                  [&](const auto& /*path*/, auto& p) { count += p.size(); });
  return count;
}

/// Parameters in 8 bits stay frozen.
template <class M>
void set_frozen(const M& module, bool frozen) {
  const auto set = [&](const auto& /*path*/, auto& p) { p.set_frozen(frozen || p.is_int8()); };
  detail::for_each_parameter_path(module, set);
}

}  // namespace hyperexpert
