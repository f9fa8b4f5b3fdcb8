#pragma once

// Shrinking a real model, from its folder alone. Adds the method to decoder.hpp.

#include "hyperexpert/decoder.hpp"
#include "hyperexpert/shrink/shrink_model.hpp"
#include "hyperexpert/shrink/within_budget.hpp"
