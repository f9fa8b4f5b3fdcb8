#pragma once

// Experts and other students, from an activation cache or from a model's folder, and their reports.
// Adds io.hpp and walk.hpp to expert.hpp.

#include "hyperexpert/distill/job.hpp"
#include "hyperexpert/distill/model.hpp"
#include "hyperexpert/io.hpp"
#include "hyperexpert/shrink/refine.hpp"
#include "hyperexpert/shrink/within_budget.hpp"
#include "hyperexpert/walk.hpp"
