#pragma once

// Activation caches, students and their training, and reports. Adds io.hpp to expert.hpp.

#include "hyperexpert/distill/job.hpp"
#include "hyperexpert/io.hpp"
#include "hyperexpert/shrink/refine.hpp"
#include "hyperexpert/shrink/within_budget.hpp"
#include "hyperexpert/train/fit.hpp"
