#pragma once

// Forwards an include path of release 0.1.
#include "hyperexpert/data/stream.hpp"
#include "hyperexpert/nn/gemma_hyper_expert.hpp"
