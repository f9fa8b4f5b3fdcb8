#pragma once

// Forwards an include path of release 0.1.
#include "hyperexpert/train/loop.hpp"
