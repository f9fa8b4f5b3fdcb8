#pragma once

// Forwards an include path of release 0.1.
#include "hyperexpert/data/cache.hpp"
