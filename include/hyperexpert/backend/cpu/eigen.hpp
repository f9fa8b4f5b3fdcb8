#pragma once

// Eigen's core, which only ever runs on the host.

#ifdef __CUDACC__
#ifndef EIGEN_NO_CUDA
#define EIGEN_NO_CUDA  // or Eigen turns its vector code off, and differs from that of a .cpp file
#endif
#pragma nv_diagnostic push
#pragma nv_diag_suppress 177, 550
#endif

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // false, from g++ 12's AVX-512 headers
#endif

#include <Eigen/Core>

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic pop
#endif

#ifdef __CUDACC__
#pragma nv_diagnostic pop
#endif
