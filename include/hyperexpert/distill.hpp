#pragma once

// Activation caches, error measures, reports, and a ready loop. Adds io.hpp to expert.hpp.

#include "hyperexpert/distill/cache.hpp"
#include "hyperexpert/distill/job.hpp"
#include "hyperexpert/distill/metrics.hpp"
#include "hyperexpert/distill/metrics_log.hpp"
#include "hyperexpert/distill/report.hpp"
#include "hyperexpert/distill/run_folder.hpp"
#include "hyperexpert/distill/split.hpp"
#include "hyperexpert/distill/step_guard.hpp"
#include "hyperexpert/distill/summary.hpp"
#include "hyperexpert/io.hpp"
