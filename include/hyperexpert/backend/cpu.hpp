#pragma once

// The CPU back end: its tag and all its kernels.

#include "hyperexpert/backend/cpu/attention.hpp"
#include "hyperexpert/backend/cpu/bf16_products.hpp"
#include "hyperexpert/backend/cpu/eigen_cpu.hpp"
#include "hyperexpert/backend/cpu/eigen_views.hpp"
#include "hyperexpert/backend/cpu/product.hpp"
#include "hyperexpert/backend/cpu/rows.hpp"
#include "hyperexpert/backend/cpu/sort.hpp"
#include "hyperexpert/backend/cpu/sparse_products.hpp"
