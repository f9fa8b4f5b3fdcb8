find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

function(hyperexpert_example name)
  hyperexpert_program(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE CLI11::CLI11 $<TARGET_NAME_IF_EXISTS:hyperexpert::mpi>)
endfunction()
hyperexpert_example(distill)
