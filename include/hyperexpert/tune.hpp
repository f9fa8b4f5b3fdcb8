#pragma once

// Fine-tuning a real model on a file of examples, with the ready loop.

#include "hyperexpert/decoder.hpp"
#include "hyperexpert/train/example_loss.hpp"
#include "hyperexpert/train/loop.hpp"

#ifdef HX_HEAVY_LOOPS  // from compiled.hpp
HX_HEAVY_LOOPS(extern template, float)
HX_HEAVY_LOOPS(extern template, bfloat16)
#endif
