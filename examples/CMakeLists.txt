find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

option(HYPEREXPERT_QUICK_EXAMPLES "Build them for tests: at -O1, and only distill by nvcc" OFF)
if(HYPEREXPERT_QUICK_EXAMPLES)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)
endif()

foreach(name distill train_lm capture evaluate generate finetune)
  hyperexpert_program(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE CLI11::CLI11 $<TARGET_NAME_IF_EXISTS:hyperexpert::mpi>)
  if(name STREQUAL distill OR NOT HYPEREXPERT_QUICK_EXAMPLES)
    hyperexpert_use_nvcc(${name})
  endif()
endforeach()

# Lessons that need nothing but the library.
hyperexpert_program(own_loop own_loop.cpp)
hyperexpert_program(own_layer own_layer.cpp)
hyperexpert_program(own_student own_student.cpp)
find_package(Threads REQUIRED)
target_link_libraries(own_student PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
