find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

function(hyperexpert_example name)
  hyperexpert_program(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE CLI11::CLI11 $<TARGET_NAME_IF_EXISTS:hyperexpert::mpi>)
  hyperexpert_use_nvcc(${name})
endfunction()
hyperexpert_example(distill)
foreach(name train_lm capture evaluate generate finetune)
  hyperexpert_example(${name})
endforeach()

# Lessons that need nothing but the library.
hyperexpert_program(own_loop own_loop.cpp)
hyperexpert_program(own_layer own_layer.cpp)
hyperexpert_program(own_student own_student.cpp)
find_package(Threads REQUIRED)
target_link_libraries(own_student PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
