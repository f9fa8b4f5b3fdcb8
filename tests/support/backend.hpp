#pragma once

// The back end that the portable suites run on.

#include "support/check.hpp"

namespace support {

using Backend = hx::EigenCpu;

}  // namespace support
