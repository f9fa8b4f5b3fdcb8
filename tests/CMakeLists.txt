find_package(Boost REQUIRED COMPONENTS unit_test_framework)
find_package(Threads REQUIRED)

set(HYPEREXPERT_SUITES "layers;methods;mpi;threads;mistakes;gpu" CACHE STRING "The suites to build")
option(HYPEREXPERT_SANITIZE "Build the CPU's suites with AddressSanitizer and UBSan" OFF)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)

# A Boost.Test program. Its files compile as one unit, so that they share the kernels' code; each
# wraps its cases and helpers in a BOOST_AUTO_TEST_SUITE of its own.
function(hyperexpert_suite name)
  hyperexpert_program(test_${name} ${PROJECT_SOURCE_DIR}/tests/support/main.cpp ${ARGN})
  target_link_libraries(test_${name} PRIVATE Boost::unit_test_framework Threads::Threads)
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(test_${name} PRIVATE HX_TEST_DATA="${PROJECT_SOURCE_DIR}/tests")
  set_target_properties(test_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(name STREQUAL threads)
    target_compile_options(test_${name} PRIVATE -O0 -fsanitize=thread)
    target_link_options(test_${name} PRIVATE -fsanitize=thread)
  elseif(HYPEREXPERT_SANITIZE)
    target_compile_options(test_${name} PRIVATE -O0 ${sanitizers})
    target_link_options(test_${name} PRIVATE ${sanitizers})
  endif()
  add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:test_${name}>)
endfunction()

# The test files that lie in these folders.
function(hyperexpert_tests_in result)
  set(found "")
  foreach(folder ${ARGN})
    file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.cpp)
    list(APPEND found ${files})
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# `layers` covers the kernels, whose code the optimiser changes, and `methods` what is made of them.
hyperexpert_tests_in(layers_tests core backend backend/cpu autodiff ops nn optim)
hyperexpert_tests_in(methods_tests models io pretrained data report train walk distill shrink)
hyperexpert_tests_in(threads_tests threads)

# A file that names support::Backend runs on the GPU too.
set(portable_tests "")
foreach(file ${layers_tests} ${methods_tests})
  file(STRINGS ${file} uses REGEX "support::Backend|<Backend,")
  if(uses)
    list(APPEND portable_tests ${file})
  endif()
endforeach()

foreach(suite ${HYPEREXPERT_SUITES})
  if(suite MATCHES "^(layers|methods|threads)$")
    hyperexpert_suite(${suite} ${${suite}_tests})
  elseif(suite STREQUAL cpu) # the first two as one, which builds sooner than both
    hyperexpert_suite(cpu ${layers_tests} ${methods_tests})
  elseif(suite STREQUAL gpu)
    add_subdirectory(backend/cuda)
  else()
    add_subdirectory(${suite})
  endif()
endforeach()
