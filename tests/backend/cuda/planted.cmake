# Shows that the emulated tests catch mistakes. They are built on copies of the back end's headers,
# with faults planted in them. Each is off unless $HX_PLANTED names it, so one build serves all runs.
set(planted ${CMAKE_CURRENT_BINARY_DIR}/planted)
target_include_directories(test_cuda_emulated BEFORE PRIVATE ${planted})
target_compile_options(test_cuda_emulated PRIVATE -include ${planted}/switches.hpp)

# Turns `right` into `wrong` in the header. The kernels' test case must then fail with `symptom`.
set(headers "")
macro(plant name header right wrong case symptom)
  if(NOT DEFINED text_of_${header})
    set(original ${PROJECT_SOURCE_DIR}/include/hyperexpert/backend/cuda/${header}.hpp)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
    file(READ ${original} text_of_${header})
    list(APPEND headers ${header})
  endif()
  string(FIND "${text_of_${header}}" "${right}" found)
  if(found EQUAL -1)
    message(FATAL_ERROR "cannot plant ${name}: ${header}.hpp no longer has '${right}'")
  endif()
  string(REPLACE "${right}" "(planted_${name} ? (${wrong}) : (${right}))" text_of_${header}
                 "${text_of_${header}}")
  string(APPEND switches "inline const bool planted_${name} = planted == \"${name}\";\n")
  add_test(NAME cuda_planted_${name} COMMAND test_cuda_emulated --run_test=gpu_kernels/${case})
  set_tests_properties(cuda_planted_${name} PROPERTIES ENVIRONMENT HX_PLANTED=${name}
                                                       PASS_REGULAR_EXPRESSION "${symptom}")
endmacro()

set(products "products_agree_with_a_loop<float>")
set(attention "attention_agrees_with_the_formulas<float>")
set(wrong_values "check .* has failed")
set(overrun "AddressSanitizer: use-after-poison|outside its allocation")
plant(transpose product "operation(p.a)" "CUBLAS_OP_N" ${products} "${wrong_values}")
plant(short_leading_dimension product "p.a.stride" "p.k - 1" ${products} "cublasGemmEx failed")
plant(long_leading_dimension product "p.b.stride" "p.b.stride + 1" ${products} "${overrun}")
plant(row_bound rows "row < count" "row <= count" teams* "${overrun}")
plant(tile_bound tiles "row < rows" "row <= rows" ${attention} "${overrun}")
plant(causal_bound attention "key < op.end_key(query)" "key + 1 < op.end_key(query)" ${attention}
      "${wrong_values}")
plant(barrier team "__syncthreads()" "__syncwarp()" teams* "${wrong_values}")

foreach(header ${headers})
  file(CONFIGURE OUTPUT ${planted}/hyperexpert/backend/cuda/${header}.hpp
       CONTENT "${text_of_${header}}" @ONLY)
endforeach()
file(CONFIGURE OUTPUT ${planted}/switches.hpp @ONLY CONTENT [[
#include <cstdlib>
#include <string_view>
inline const std::string_view planted = std::getenv("HX_PLANTED") ? std::getenv("HX_PLANTED") : "";
@switches@
]])
