# Adds hyperexpert::compiled, where nlohmann/json is found. It is built only for a program that links
# it, with that project's compiler and flags, so an installed package still holds no machine code.
function(hyperexpert_add_compiled_target)
  if(TARGET hyperexpert::compiled OR NOT TARGET nlohmann_json::nlohmann_json)
    return()
  endif()
  set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/compiled)
  add_library(hyperexpert_compiled STATIC EXCLUDE_FROM_ALL ${folder}/float.cpp ${folder}/bfloat16.cpp)
  add_library(hyperexpert::compiled ALIAS hyperexpert_compiled)
  target_link_libraries(hyperexpert_compiled PUBLIC hyperexpert::hyperexpert)
  target_precompile_headers(hyperexpert_compiled INTERFACE
                            "$<$<COMPILE_LANGUAGE:CXX>:<hyperexpert/compiled.hpp$<ANGLE-R>>")
  set_target_properties(hyperexpert_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                        EXPORT_COMPILE_COMMANDS OFF)
endfunction()
