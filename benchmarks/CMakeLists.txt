find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

# Each .cpp file is a program.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  hyperexpert_program(${name} ${source})
  target_link_libraries(${name} PRIVATE CLI11::CLI11 Threads::Threads)
endforeach()
hyperexpert_use_nvcc(bench)
