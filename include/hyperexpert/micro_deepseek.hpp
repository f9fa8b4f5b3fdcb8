#pragma once

// The MoE language model and generation, on top of expert.hpp.

#include "hyperexpert/expert.hpp"
#include "hyperexpert/nn/micro_deepseek.hpp"
