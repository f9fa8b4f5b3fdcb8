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

# The test files that lie in these folders.
function(hyperexpert_tests_in result)
  set(found "")
  foreach(folder ${ARGN})
    file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.cpp)
    list(APPEND found ${files})
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

find_package(Threads REQUIRED)
hyperexpert_tests_in(layers_tests core backend backend/cpu autodiff ops nn models optim)
hyperexpert_tests_in(methods_tests io pretrained data report train distill shrink)
foreach(suite layers methods)
  hyperexpert_suite(${suite} ${${suite}_tests})
  target_link_libraries(test_${suite} PRIVATE Threads::Threads)
endforeach()

add_subdirectory(mpi)
add_subdirectory(mistakes)

option(HYPEREXPERT_THREAD_SANITIZER "Test inference and the batch stream under ThreadSanitizer" ON)
if(HYPEREXPERT_THREAD_SANITIZER)
  hyperexpert_suite(threads threads/inference.cpp threads/stream.cpp)
  target_compile_options(test_threads PRIVATE -O0 -fsanitize=thread)
  target_link_libraries(test_threads PRIVATE -fsanitize=thread Threads::Threads)
endif()

# A file that names support::Backend runs on the GPU too.
set(portable_tests "")
foreach(file ${layers_tests} ${methods_tests})
  file(STRINGS ${file} uses REGEX "support::Backend|<Backend,")
  if(uses)
    list(APPEND portable_tests ${file})
  endif()
endforeach()
add_subdirectory(backend/cuda)
