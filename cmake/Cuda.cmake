# Adds hyperexpert::cuda, for CUDA sources that include <hyperexpert/cuda.hpp>, where the toolkit
# is found.
function(hyperexpert_add_cuda_target)
  find_package(CUDAToolkit 12 QUIET)
  if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cublas OR TARGET hyperexpert::cuda)
    return()
  endif()
  add_library(hyperexpert::cuda INTERFACE IMPORTED ${ARGN})
  target_link_libraries(hyperexpert::cuda INTERFACE hyperexpert::hyperexpert CUDA::cublas)
  set(flags "")
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # it does not know that nvcc has C++20
    list(APPEND flags -std=c++20)
  else()
    target_compile_features(hyperexpert::cuda INTERFACE cuda_std_20)
  endif()
  # OpenMP's own target covers C++ sources alone, and all sources must see the same CPU back end.
  if(TARGET OpenMP::OpenMP_CXX)
    list(APPEND flags -Xcompiler=${OpenMP_CXX_FLAGS})
  endif()
  target_compile_options(hyperexpert::cuda INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")

  # NCCL serves only MPI's ranks, which the Python package does not have.
  if(TARGET hyperexpert::mpi AND NOT SKBUILD
     AND (HYPEREXPERT_WITH_NCCL OR NOT DEFINED HYPEREXPERT_WITH_NCCL))
    set(hints ${NCCL_ROOT} $ENV{NCCL_ROOT} ${CUDAToolkit_BIN_DIR}/..)
    find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${hints} PATH_SUFFIXES include)
    find_library(NCCL_LIBRARY nccl HINTS ${hints} PATH_SUFFIXES lib lib64)
    if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
      target_include_directories(hyperexpert::cuda INTERFACE ${NCCL_INCLUDE_DIR})
      target_link_libraries(hyperexpert::cuda INTERFACE ${NCCL_LIBRARY})
      target_compile_definitions(hyperexpert::cuda INTERFACE HYPEREXPERT_WITH_NCCL)
    endif()
  endif()
endfunction()

# Our programs get machine code for Ampere, and PTX that the driver compiles for any later GPU. The
# Python package is built once and may run anywhere, and a driver that is older than nvcc cannot
# compile its PTX. So it gets machine code for each common generation that this nvcc knows.
function(hyperexpert_default_architectures result)
  set(architectures 80)
  if(SKBUILD)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
    set(architectures 90)
    foreach(generation 75 80 100 120)
      if(known MATCHES "sm_${generation}\n")
        list(APPEND architectures ${generation}-real)
      endif()
    endforeach()
  endif()
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()

# Enables the CUDA language for our own programs, where nvcc works.
macro(hyperexpert_enable_nvcc)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER AND TARGET hyperexpert::cuda)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      hyperexpert_default_architectures(CMAKE_CUDA_ARCHITECTURES)
    endif()
    # These flags reach the host's compiler alone: nvcc always optimises device code.
    set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "nvcc's flags in a release build")
    enable_language(CUDA)
    set(HYPEREXPERT_HAS_NVCC ON)
  endif()
endmacro()

# Has nvcc compile one of our programs, where it is found, so that it has the GPU back end too.
function(hyperexpert_use_nvcc target)
  if(NOT HYPEREXPERT_HAS_NVCC)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CUDA)
  # Linked by the C++ compiler, which understands MPI's and OpenMP's flags.
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${target} PRIVATE hyperexpert::cuda)
  if(HYPEREXPERT_WARNINGS_AS_ERRORS)
    target_compile_options(${target} PRIVATE --Werror=all-warnings)
  endif()
endfunction()
