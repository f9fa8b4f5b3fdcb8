if(NOT TARGET hyperexpert::mpi OR NOT MPIEXEC_EXECUTABLE)
  add_test(NAME mpi COMMAND ${CMAKE_COMMAND} -E echo "skipped: this build has no MPI")
  set_tests_properties(mpi PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
  return()
endif()

set(launcher ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3)
hyperexpert_suite(mpi training.cpp)
target_link_libraries(test_mpi PRIVATE hyperexpert::mpi)

# Open MPI 4 and 5 must be told to run in a container, as root and on fewer than three cores.
set(environment
    OMP_NUM_THREADS=1
    OMPI_ALLOW_RUN_AS_ROOT=1
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1
    PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    ASAN_OPTIONS=detect_leaks=0) # MPI keeps memory until the process ends
set_tests_properties(mpi PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 300)
