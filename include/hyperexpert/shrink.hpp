#pragma once

// Shrinking a real model, from its folder alone. Adds the method to decoder.hpp.

#include "hyperexpert/decoder.hpp"
#include "hyperexpert/shrink/block_walk.hpp"
#include "hyperexpert/shrink/shrink_folder.hpp"
#include "hyperexpert/shrink/within_budget.hpp"
