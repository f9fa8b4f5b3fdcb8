#pragma once

// Forwards an include path of release 0.1.
#include "hyperexpert/distill/layer_run.hpp"
