# find_package(hyperexpert) gives hyperexpert::hyperexpert, hyperexpert::mpi where there is MPI,
# and hyperexpert::cuda where there is CUDA.
cmake_policy(VERSION 3.21)
include(${CMAKE_CURRENT_LIST_DIR}/hyperexpertTargets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Dependencies.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake)

hyperexpert_link_dependencies(hyperexpert::hyperexpert)
if(hyperexpert_problem)
  set(hyperexpert_FOUND FALSE)
  set(hyperexpert_NOT_FOUND_MESSAGE "${hyperexpert_problem}")
  return()
endif()
if(HYPEREXPERT_WITH_MPI OR NOT DEFINED HYPEREXPERT_WITH_MPI)
  hyperexpert_add_mpi_target()
endif()
if(HYPEREXPERT_CUDA OR NOT DEFINED HYPEREXPERT_CUDA)
  hyperexpert_add_cuda_target()
endif()
