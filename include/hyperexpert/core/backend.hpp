#pragma once

#include <concepts>
#include <cstddef>
#include <ostream>
#include <string>

#include "hyperexpert/core/error.hpp"
#include "hyperexpert/core/scalar.hpp"

namespace hyperexpert {

/// How a kernel, which cannot throw, reports a bad value. It fills in `B::fault()`, and
/// `B::check_fault()` throws: at once on a CPU, at the next read on a GPU.
struct Fault {
  using Describe = std::string (*)(const Fault&);

  Describe describe = nullptr;  // makes the message, on the host; null while all is well
  const char* op = nullptr;
  Index position = 0;
  Index value = 0;
  Index limit = 0;

  /// The first fault is kept: later ones may only follow from it. On a GPU many threads may raise
  /// one at once, and one of them wins whole.
  HX_KERNEL void raise(const Fault& fault) {
#ifdef __CUDA_ARCH__
    using Word = unsigned long long;
    const auto claim = reinterpret_cast<Word>(fault.describe);
    if (atomicCAS(reinterpret_cast<Word*>(&describe), Word{0}, claim) == 0) *this = fault;
#else
    if (describe == nullptr) *this = fault;
#endif
  }
};

/// A back-end tag: memory, and the kernels in core/kernels/launch.hpp and core/primitives.hpp.
/// Work may run later than its call, but runs in order; `download` waits for it.
template <class B>
concept Backend = requires(void* to, const void* from, std::size_t bytes) {
  { B::is_host } -> std::convertible_to<bool>;  // whether the host can use its pointers
  { B::chunk } -> std::convertible_to<Index>;   // the elements that one team takes at a time
  { B::total_memory() } -> std::same_as<std::size_t>;
  { B::allocate(bytes) } -> std::same_as<void*>;  // aligned to 64 bytes
  B::release(to);
  B::zero(to, bytes);
  B::copy(to, from, bytes);
  B::upload(to, from, bytes);  // `from` is free again on return
  B::download(to, from, bytes);
  B::synchronize();
  { B::fault() } -> std::same_as<Fault*>;
  B::check_fault();
};

/// Specialise this, with `static void run(const Op&)`, to implement Op on a back end.
template <class Op, class B>
struct Kernel;

template <Backend B, class Op>
void run(const Op& op) {
  Kernel<Op, B>::run(op);
}

namespace detail {

/// An operating system grants more memory than it has, and kills the process that uses it.
template <Backend B>
HX_COLD void require_memory(const char* what, double bytes) {
  const std::size_t total = B::total_memory();
  const auto in_full = +[](std::ostream& out) -> std::ostream& {
    out.precision(0);
    return out << std::fixed;
  };
  require(bytes <= static_cast<double>(total), what, " needs ", in_full, bytes,
          " bytes, but there are ", total, " bytes of memory");
}

/// Puts a plain sentence first among the errors for wrong template arguments.
template <class B, class T>
constexpr bool check_layer_types() {
  static_assert(Backend<B>, "the first template argument must be a back end, such as hx::EigenCpu");
  static_assert(Real<T>, "the scalar type must be float, double or hx::bfloat16");
  return true;
}

}  // namespace detail
}  // namespace hyperexpert
