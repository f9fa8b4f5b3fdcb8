#pragma once

// A model's folder, one layer at a time, for students of your own. Adds the walk, `fit` and the
// predicted KL to decoder.hpp.

#include "hyperexpert/decoder.hpp"
#include "hyperexpert/train/fit.hpp"
#include "hyperexpert/walk/predicted_kl.hpp"
#include "hyperexpert/walk/walk.hpp"
