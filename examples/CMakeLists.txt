find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

option(HYPEREXPERT_QUICK_EXAMPLES "Build them for tests: as one program, at -O1, for the CPU" OFF)

# Each .cpp file is a program. Those that the Python tests drive are built beside the examples.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(HYPEREXPERT_BUILD_TESTS)
  file(GLOB test_programs CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/programs/*.cpp)
  list(APPEND sources ${test_programs})
endif()
set(mpi $<TARGET_NAME_IF_EXISTS:hyperexpert::mpi>)

if(HYPEREXPERT_QUICK_EXAMPLES)
  hyperexpert_join_programs(programs.cpp ${sources})
  hyperexpert_program(programs programs.cpp)
  target_link_libraries(programs PRIVATE CLI11::CLI11 Threads::Threads ${mpi})
  target_include_directories(programs PRIVATE .)
  target_compile_options(programs PRIVATE -O1)
  foreach(source ${sources})
    cmake_path(GET source STEM name)
    add_custom_command(TARGET programs POST_BUILD
                       COMMAND ${CMAKE_COMMAND} -E create_symlink programs ${name})
  endforeach()
  return()
endif()

foreach(source ${sources})
  cmake_path(GET source STEM name)
  hyperexpert_program(${name} ${source})
  target_link_libraries(${name} PRIVATE CLI11::CLI11 Threads::Threads)
  # Those that use common/ also get MPI and the GPU, where they are found.
  file(STRINGS ${source} uses_common REGEX "#include \"common/")
  if(uses_common)
    target_link_libraries(${name} PRIVATE ${mpi})
    hyperexpert_use_nvcc(${name})
  endif()
endforeach()
