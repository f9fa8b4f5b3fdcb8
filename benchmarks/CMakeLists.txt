find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

hyperexpert_program(limits limits.cpp)
foreach(name bench chunked)
  hyperexpert_program(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE CLI11::CLI11)
endforeach()
hyperexpert_use_nvcc(bench)
