#pragma once

// Moved: this path stays for the programs that name it.
#include "hyperexpert/models/generation.hpp"
