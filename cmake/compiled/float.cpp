#include <hyperexpert/compiled.hpp>
#include <hyperexpert/tune.hpp>

HX_HEAVY_TEMPLATES(template, float)
HX_HEAVY_LOOPS(template, float)
HX_HEAVY_SHARED(template)
