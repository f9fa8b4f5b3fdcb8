#include <hyperexpert/compiled.hpp>
#include <hyperexpert/tune.hpp>

HX_HEAVY_TEMPLATES(template, bfloat16)
HX_HEAVY_LOOPS(template, bfloat16)
