#pragma once

// The MoE language model and generation, on top of expert.hpp.

#include "hyperexpert/expert.hpp"
#include "hyperexpert/models/micro_deepseek.hpp"
