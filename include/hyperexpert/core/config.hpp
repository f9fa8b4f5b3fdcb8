#pragma once

// Macros, so that a program can test them with #if. CMakeLists.txt reads them too.
// NOLINTBEGIN(modernize-macro-to-enum)
#define HYPEREXPERT_VERSION_MAJOR 0
#define HYPEREXPERT_VERSION_MINOR 2
#define HYPEREXPERT_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

/// major · 10000 + minor · 100 + patch
#define HYPEREXPERT_VERSION \
  (HYPEREXPERT_VERSION_MAJOR * 10000 + HYPEREXPERT_VERSION_MINOR * 100 + HYPEREXPERT_VERSION_PATCH)

/// A function takes on its caller's instruction set only where it is inlined. clang inlines what is
/// marked, one level at a time. g++ flattens a whole kernel from its top, and a forced inline on
/// the way would stop it. At -O0 clang would also emit the half-inlined steps, and crash on them.
#if (defined(__clang__) && defined(__OPTIMIZE__)) || defined(__CUDA_ARCH__)
#define HX_INLINE inline __attribute__((always_inline, flatten))
#else
#define HX_INLINE inline
#endif

/// For host code that many ops call, and for code that runs once or never. Both shorten a build:
/// the first is compiled once, and the second also for size.
#define HX_OUTLINE __attribute__((noinline)) inline
#define HX_COLD __attribute__((cold, noinline)) inline

/// Marks a function that kernels call, on any back end. It cannot throw or allocate, and of the
/// standard library it can call <cmath> alone.
#ifdef __CUDACC__
#define HX_KERNEL __host__ __device__ HX_INLINE
#else
#define HX_KERNEL HX_INLINE
#endif
