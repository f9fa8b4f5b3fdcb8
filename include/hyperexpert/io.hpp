#pragma once

// safetensors, .npy and checkpoints. Adds nlohmann/json to what expert.hpp needs.

#include "hyperexpert/expert.hpp"
#include "hyperexpert/io/checkpoint.hpp"
#include "hyperexpert/io/load_block.hpp"
#include "hyperexpert/io/load_expert.hpp"
#include "hyperexpert/io/load_model.hpp"
#include "hyperexpert/io/npy.hpp"
#include "hyperexpert/io/safetensors.hpp"
#include "hyperexpert/io/safetensors_writer.hpp"
#include "hyperexpert/io/weights.hpp"
