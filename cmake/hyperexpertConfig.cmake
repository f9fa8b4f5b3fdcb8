# find_package(hyperexpert) gives hyperexpert::hyperexpert, and hyperexpert::mpi where there is MPI.
cmake_policy(VERSION 3.21)
include(${CMAKE_CURRENT_LIST_DIR}/hyperexpertTargets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Dependencies.cmake)

hyperexpert_link_dependencies(hyperexpert::hyperexpert)
if(hyperexpert_problem)
  set(hyperexpert_FOUND FALSE)
  set(hyperexpert_NOT_FOUND_MESSAGE "${hyperexpert_problem}")
  return()
endif()
if(HYPEREXPERT_WITH_MPI OR NOT DEFINED HYPEREXPERT_WITH_MPI)
  hyperexpert_add_mpi_target()
endif()
