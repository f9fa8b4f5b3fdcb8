#pragma once

// Activation caches, students and their training, and reports. Adds io.hpp to expert.hpp.

#include "hyperexpert/distill/fit.hpp"
#include "hyperexpert/distill/job.hpp"
#include "hyperexpert/distill/refine.hpp"
#include "hyperexpert/distill/within_budget.hpp"
#include "hyperexpert/io.hpp"
