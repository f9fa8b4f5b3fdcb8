# One of our own programs: an example, a test or a benchmark. None of this reaches a user's target.
function(hyperexpert_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE hyperexpert::hyperexpert)
  set_target_properties(${name} PROPERTIES CXX_EXTENSIONS OFF)
  set(warnings -Wall -Wextra -Wpedantic)
  if(HYPEREXPERT_WARNINGS_AS_ERRORS)
    list(APPEND warnings -Werror)
  endif()
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
endfunction()

# hyperexpert_join_programs(OUT [NO_MAIN] SOURCE...): see scripts/join-programs.
function(hyperexpert_join_programs out)
  cmake_parse_arguments(PARSE_ARGV 1 join NO_MAIN "" "")
  set(script ${PROJECT_SOURCE_DIR}/scripts/join-programs)
  if(join_NO_MAIN)
    set(flag --no-main)
  endif()
  add_custom_command(OUTPUT ${out} COMMAND ${script} ${flag} ${out} ${join_UNPARSED_ARGUMENTS}
                     DEPENDS ${script} ${join_UNPARSED_ARGUMENTS} VERBATIM)
endfunction()
