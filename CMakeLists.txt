cmake_minimum_required(VERSION 3.21)

file(STRINGS include/hyperexpert/core/config.hpp version REGEX "^#define HYPEREXPERT_VERSION_")
list(TRANSFORM version REPLACE "[^0-9]" "")
list(JOIN version "." version)
project(hyperexpert VERSION ${version} LANGUAGES CXX
        DESCRIPTION "Distil transformer blocks into hypernetwork experts")

option(HYPEREXPERT_BUILD_EXAMPLES "Build the example programs" ${PROJECT_IS_TOP_LEVEL})
option(HYPEREXPERT_BUILD_TESTS "Build the tests" OFF)
option(HYPEREXPERT_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(HYPEREXPERT_WARNINGS_AS_ERRORS "Fail our own programs' builds on a warning" OFF)

add_library(hyperexpert INTERFACE)
add_library(hyperexpert::hyperexpert ALIAS hyperexpert)
target_include_directories(hyperexpert INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(hyperexpert INTERFACE cxx_std_20)

include(cmake/Dependencies.cmake)
hyperexpert_link_dependencies(hyperexpert REQUIRED)

include(cmake/Programs.cmake)
if(HYPEREXPERT_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(HYPEREXPERT_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
if(HYPEREXPERT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
