# Finding dependencies, for this build and for the installed package alike: the package looks for
# them on the machine that uses it.

# Links Eigen to the target, and OpenMP and nlohmann/json where they are found. Sets
# hyperexpert_problem where there is no usable Eigen.
macro(hyperexpert_link_dependencies target)
  set(hyperexpert_problem "")
  # No version is asked for: Eigen 5 refuses a request for 3.4, and Eigen 3.4.0 the range 3.4...5.
  if(NOT TARGET Eigen3::Eigen)
    find_package(Eigen3 QUIET NO_MODULE)
  endif()
  if(NOT TARGET Eigen3::Eigen)
    set(hyperexpert_problem "hyperexpert needs Eigen: install libeigen3-dev, or set Eigen3_DIR")
  elseif(Eigen3_VERSION AND Eigen3_VERSION VERSION_LESS 3.4)
    set(hyperexpert_problem "hyperexpert needs Eigen 3.4 or later, but found ${Eigen3_VERSION}")
  endif()
  find_package(OpenMP QUIET COMPONENTS CXX)
  if(NOT TARGET nlohmann_json::nlohmann_json)
    find_package(nlohmann_json QUIET)
  endif()
  foreach(hyperexpert_dependency Eigen3::Eigen OpenMP::OpenMP_CXX nlohmann_json::nlohmann_json)
    if(TARGET ${hyperexpert_dependency})
      target_link_libraries(${target} INTERFACE $<BUILD_INTERFACE:${hyperexpert_dependency}>)
    endif()
  endforeach()
endmacro()

# Adds hyperexpert::mpi, for programs that include <hyperexpert/mpi.hpp>, where MPI is found.
function(hyperexpert_add_mpi_target)
  find_package(MPI QUIET COMPONENTS CXX)
  if(MPI_CXX_FOUND AND NOT TARGET hyperexpert::mpi)
    add_library(hyperexpert::mpi INTERFACE IMPORTED ${ARGN})
    target_link_libraries(hyperexpert::mpi INTERFACE hyperexpert::hyperexpert MPI::MPI_CXX)
    target_compile_definitions(hyperexpert::mpi INTERFACE HYPEREXPERT_WITH_MPI)
  endif()
endfunction()
