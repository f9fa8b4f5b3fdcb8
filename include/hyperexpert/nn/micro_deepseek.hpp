#pragma once

// Moved: this path stays for the programs that name it.
#include "hyperexpert/models/micro_deepseek.hpp"
