find_package(Boost REQUIRED COMPONENTS unit_test_framework)

# A Boost.Test program. Its files compile as one unit, so that they share the kernels' code; each
# wraps its cases and helpers in a BOOST_AUTO_TEST_SUITE of its own.
function(hyperexpert_suite name)
  hyperexpert_program(test_${name} ${PROJECT_SOURCE_DIR}/tests/support/main.cpp ${ARGN})
  target_link_libraries(test_${name} PRIVATE Boost::unit_test_framework)
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(test_${name} PRIVATE HX_TEST_DATA="${PROJECT_SOURCE_DIR}/tests")
  set_target_properties(test_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:test_${name}>)
endfunction()

hyperexpert_suite(io io/safetensors.cpp io/npy.cpp io/weights.cpp io/checkpoint.cpp io/fixtures.cpp
                  backend/cpu/cgroup.cpp)
find_package(Threads REQUIRED)
target_link_libraries(test_io PRIVATE Threads::Threads)
add_subdirectory(mpi)

hyperexpert_suite(distill data/cache.cpp data/stream.cpp report/report.cpp distill/fitting.cpp
                  distill/fit.cpp distill/hyper_block.cpp optim/muon.cpp)
target_link_libraries(test_distill PRIVATE Threads::Threads)

# These run on any back end: they name it support::Backend.
set(layers_tests core/tensor.cpp backend/products.cpp autodiff/tape.cpp ops/gradients.cpp
                 ops/values.cpp nn/gemma_hyper_expert.cpp optim/optimizers.cpp nn/attention.cpp
                 nn/moe.cpp models/micro_deepseek.cpp nn/chunked_expert.cpp autodiff/aliasing.cpp)
hyperexpert_suite(layers ${layers_tests} core/numbers.cpp models/sampler.cpp backend/cpu/kernels.cpp
                  autodiff/allocations.cpp)

add_subdirectory(mistakes)

option(HYPEREXPERT_THREAD_SANITIZER "Test inference and the batch stream under ThreadSanitizer" ON)
if(HYPEREXPERT_THREAD_SANITIZER)
  hyperexpert_suite(threads threads/inference.cpp threads/stream.cpp)
  target_compile_options(test_threads PRIVATE -O0 -fsanitize=thread)
  target_link_libraries(test_threads PRIVATE -fsanitize=thread Threads::Threads)
endif()

set(portable_tests ${layers_tests} distill/hyper_block.cpp)
add_subdirectory(backend/cuda)
