# A user's project. scripts/check-consumers builds a copy of it for each way in.
cmake_minimum_required(VERSION 3.21)
project(consumer CXX)

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(hyperexpert GIT_REPOSITORY ${GIT_URL} GIT_TAG main)
  FetchContent_MakeAvailable(hyperexpert)
elseif(SUBDIRECTORY)
  add_subdirectory(${SUBDIRECTORY} hyperexpert)
else()
  find_package(hyperexpert 0.1 REQUIRED)
  find_package(hyperexpert REQUIRED) # as a project's second folder would
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE hyperexpert::hyperexpert)
if(WITH_EXTRAS)
  target_compile_definitions(consumer PRIVATE WITH_IO)
  target_link_libraries(consumer PRIVATE $<TARGET_NAME_IF_EXISTS:hyperexpert::mpi>)
endif()
