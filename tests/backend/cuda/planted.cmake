# Shows that the emulated tests catch mistakes. They are built on copies of the back end's headers,
# with faults planted in them. Each is off unless $HX_PLANTED names it, so one build serves all runs.
set(planted ${CMAKE_CURRENT_BINARY_DIR}/planted)
target_include_directories(test_cuda_emulated BEFORE PRIVATE ${planted})
target_compile_options(test_cuda_emulated PRIVATE -include ${planted}/switches.hpp)

# Turns `right` into `wrong` in the header. The test case must then fail with `symptom`.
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
  add_test(NAME cuda_planted_${name} COMMAND test_cuda_emulated --run_test=${case})
  set_tests_properties(cuda_planted_${name} PROPERTIES ENVIRONMENT HX_PLANTED=${name}
                                                       PASS_REGULAR_EXPRESSION "${symptom}")
endmacro()

set(products "gpu_kernels/products_agree_with_a_loop<float>")
set(attention "gpu_attention/it_agrees_with_the_formulas<float>")
set(teams "gpu_kernels/teams*")
set(ranks gpu_ranks/no_gradient_passes_through_the_host)
set(batches gpu_training/a_place_is_filled_again_only_after_its_batch_is_taken)
set(wrong_values "check .* has failed")
set(overrun "AddressSanitizer: use-after-poison|outside its allocation")
plant(transpose product "operation(p.a)" "CUBLAS_OP_N" ${products} "${wrong_values}")
plant(short_leading_dimension product "p.a.stride" "p.k - 1" ${products} "cublasGemmEx failed")
plant(long_leading_dimension product "p.b.stride" "p.b.stride + 1" ${products} "${overrun}")
plant(row_bound rows "row < count" "row <= count" ${teams} "${overrun}")
plant(causal_bound query_block "i < first + count" "i + 1 < first + count" ${attention}
      "${wrong_values}")
plant(factor_step batched_product "b.steps[inner]" "b.steps[inner] / 2" ${attention} "${wrong_values}")
plant(result_step batched_product "c.steps[inner]" "c.steps[inner] / 2" ${attention} "results .* overlap")
plant(sequence_step attention "op_.key_offset(op_.heads)" "op_.keys * stride" ${attention}
      "${wrong_values}")
plant(adding_before_zeroing attention "CublasGpu::zero(dk_sums, bytes_of<A>(sums))" "void()"
      ${attention} "${wrong_values}")
plant(joining_before_the_id nccl "ranks.broadcast(std::span(&id, 1))" "void()" ${ranks}
      "no common NCCL id")
plant(summing_out_of_order nccl "Context::get().stream" "make_stream(cudaStreamNonBlocking).release()"
      ${ranks} "${wrong_values}")
plant(reading_too_early cublas_gpu "cudaEventRecord(now.get(), shared)" "cudaSuccess" ${batches}
      "${wrong_values}|${overrun}")
plant(barrier team "__syncthreads()" "__syncwarp()" ${teams} "${wrong_values}")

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
