find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

# Each .cpp file is a program.
file(GLOB sources CONFIGURE_DEPENDS cpp/*.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  hyperexpert_program(${name} ${source})
  target_link_libraries(${name} PRIVATE CLI11::CLI11 Threads::Threads)
endforeach()
hyperexpert_use_nvcc(bench)
hyperexpert_use_nvcc(decoder_speed)

# The same with the flags that many users compile with, which must cost no speed.
if(NOT HYPEREXPERT_HAS_NVCC)
  hyperexpert_program(bench_native cpp/bench.cpp)
  target_link_libraries(bench_native PRIVATE CLI11::CLI11)
  target_compile_options(bench_native PRIVATE -O3 -march=native)
endif()
