# The portable suites, and the GPU's own, run twice more: built by nvcc, and on the emulated GPU.
# Each build is one unoptimised unit, which compiles every kernel once.
set(tests ${PROJECT_SOURCE_DIR}/tests)
set(sources support/main.cpp support/backend.hpp backend/cuda/kernels.cpp backend/cuda/attention.cpp
            backend/cuda/runtime.cpp backend/cuda/ranks.cpp backend/cuda/training.cpp
            backend/cuda/memory_plan.cpp ${portable_tests})
list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n")
list(JOIN sources "" unit)

function(hyperexpert_gpu_program name source)
  hyperexpert_program(${name} ${source})
  target_link_libraries(${name} PRIVATE Boost::unit_test_framework Threads::Threads)
  target_include_directories(${name} PRIVATE ${tests})
  target_compile_definitions(${name} PRIVATE HX_TEST_DATA="${tests}")
endfunction()

function(hyperexpert_gpu_suite name)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "${unit}${ARGN}")
  hyperexpert_gpu_program(test_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  add_test(NAME ${name} COMMAND test_${name})
  add_test(NAME ${name}_without_gpu COMMAND test_${name} --run_test=without_gpu)
  set_tests_properties(${name}_without_gpu PROPERTIES
                       ENVIRONMENT "CUDA_VISIBLE_DEVICES=-1;HX_TEST_WITHOUT_GPU=1")
endfunction()

if(HYPEREXPERT_HAS_NVCC)
  set(CMAKE_CUDA_FLAGS_RELEASE "")
  if(HYPEREXPERT_QUICK_EXAMPLES AND HYPEREXPERT_BUILD_EXAMPLES)
    # nvcc has not seen the examples then, so it compiles the two with most GPU code in this unit.
    # CUDA 13 can skip optimising the kernels, which takes longer than all the rest.
    hyperexpert_gpu_suite(cuda "#include \"programs.hpp\"")
    file(GLOB programs ${PROJECT_SOURCE_DIR}/examples/distill.cpp ${PROJECT_SOURCE_DIR}/examples/shrink.cpp)
    hyperexpert_join_programs(programs.hpp NO_MAIN ${programs} ${tests}/consumer/surface.cpp)
    target_sources(test_cuda PRIVATE programs.hpp)
    find_package(CLI11 REQUIRED)
    target_link_libraries(test_cuda PRIVATE CLI11::CLI11 $<TARGET_NAME_IF_EXISTS:hyperexpert::mpi>)
    target_include_directories(test_cuda PRIVATE ${PROJECT_SOURCE_DIR}/examples)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
      target_compile_options(test_cuda PRIVATE --Ofast-compile=max)
    endif()
  else()
    hyperexpert_gpu_suite(cuda)
  endif()
  hyperexpert_use_nvcc(test_cuda)
  set_tests_properties(cuda PROPERTIES SKIP_RETURN_CODE 77)

  # For scripts/gpu-check: the part that gives a first verdict, and is built long before the rest.
  file(CONFIGURE OUTPUT cuda_first.cpp CONTENT [[
#include "support/main.cpp"
#include "backend/cuda/runtime.cpp"
#include "backend/products.cpp"
#include "nn/gemma_hyper_expert.cpp"
]])
  hyperexpert_gpu_program(test_cuda_first ${CMAKE_CURRENT_BINARY_DIR}/cuda_first.cpp)
  hyperexpert_use_nvcc(test_cuda_first)
  set_target_properties(test_cuda_first PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

option(HYPEREXPERT_EMULATE_CUDA "Test the GPU back end on the host, under sanitizers" ON)
if(NOT HYPEREXPERT_EMULATE_CUDA OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  message(STATUS "The emulated GPU's tests are left out: they are off, or the compiler is not g++")
  return()
endif()

# The emulator checks its own accesses by hand, and is not instrumented, because it switches stacks.
add_library(gpu_emulator OBJECT emulation/cublas.cpp emulation/lanes.cpp emulation/memory.cpp
                                emulation/nccl.cpp emulation/ranks.cpp emulation/runtime.cpp)
target_link_libraries(gpu_emulator PRIVATE hyperexpert::hyperexpert)
target_include_directories(gpu_emulator PUBLIC emulation)
target_compile_definitions(gpu_emulator PUBLIC HX_EMULATED_CUDA HYPEREXPERT_WITH_NCCL)
target_compile_options(gpu_emulator
                       PRIVATE -O2 -fno-sanitize=all -fcf-protection=none -fno-builtin-memcpy
                       INTERFACE -O0 -Wno-unknown-pragmas ${sanitizers})
target_link_options(gpu_emulator INTERFACE ${sanitizers})

hyperexpert_gpu_suite(cuda_emulated)
target_link_libraries(test_cuda_emulated PRIVATE gpu_emulator)
add_test(NAME cuda_emulated_without_pools COMMAND test_cuda_emulated --run_test=gpu_runtime)
set_tests_properties(cuda_emulated_without_pools PROPERTIES ENVIRONMENT HX_EMULATE_NO_POOLS=1)
add_test(NAME cuda_emulated_memory_plan
         COMMAND test_cuda_emulated --run_test=gpu_memory_plan/it_is_within_a_tenth_of_what_is_held)

include(planted.cmake)
