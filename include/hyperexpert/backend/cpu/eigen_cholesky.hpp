#pragma once

// Eigen's Cholesky factors, which are apart because most programs need not compile them.

#include "hyperexpert/backend/cpu/eigen.hpp"

// Only now, so that the core is included as eigen.hpp sets it up.
#include <Eigen/Cholesky>
