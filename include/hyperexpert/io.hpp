#pragma once

// safetensors, .npy and checkpoints. Adds nlohmann/json to what expert.hpp needs.

#include "hyperexpert/expert.hpp"
#include "hyperexpert/io/checkpoint.hpp"
#include "hyperexpert/io/load/block.hpp"
#include "hyperexpert/io/load/expert.hpp"
#include "hyperexpert/io/load/model.hpp"
#include "hyperexpert/io/npy.hpp"
#include "hyperexpert/io/safetensors.hpp"
#include "hyperexpert/io/safetensors_writer.hpp"
#include "hyperexpert/io/weights.hpp"
