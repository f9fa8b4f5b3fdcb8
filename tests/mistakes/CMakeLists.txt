# The compiler stops at its first error, so the words can only match that one.
set(includes "$<TARGET_PROPERTY:Eigen3::Eigen,INTERFACE_INCLUDE_DIRECTORIES>")
function(hyperexpert_mistake name words)
  string(TOUPPER ${name} macro)
  add_test(NAME mistake_${name}
           COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -Wfatal-errors -D${macro}
                   -I${PROJECT_SOURCE_DIR}/include "-isystem$<JOIN:${includes},;-isystem>"
                   ${CMAKE_CURRENT_SOURCE_DIR}/mistakes.cpp
           COMMAND_EXPAND_LISTS)
  set_tests_properties(mistake_${name} PROPERTIES PASS_REGULAR_EXPRESSION "error: [^\n]*${words}")
endfunction()

hyperexpert_mistake(integer_layer "the scalar type must be float, double or hx::bfloat16")
hyperexpert_mistake(swapped_arguments "the first template argument must be a back end")
hyperexpert_mistake(double_input "mixed scalar types")
hyperexpert_mistake(double_target "mixed scalar types")
hyperexpert_mistake(foreign_input "mixed back ends")
hyperexpert_mistake(foreign_inference "mixed back ends")
hyperexpert_mistake(foreign_tape "mixed back ends")
hyperexpert_mistake(small_tape "the tape is too small")
