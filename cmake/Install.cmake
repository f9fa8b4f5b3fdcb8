# The headers and a CMake package that hold no absolute path, and an archive of the two.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_DATADIR}/cmake/hyperexpert)
set(version_file ${PROJECT_BINARY_DIR}/hyperexpertConfigVersion.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)

install(DIRECTORY include/ TYPE INCLUDE FILES_MATCHING PATTERN "*.hpp")
install(TARGETS hyperexpert EXPORT hyperexpertTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT hyperexpertTargets NAMESPACE hyperexpert:: DESTINATION ${package_folder})
install(FILES cmake/hyperexpertConfig.cmake cmake/Dependencies.cmake cmake/Cuda.cmake
              cmake/Compiled.cmake ${version_file}
        DESTINATION ${package_folder})
install(DIRECTORY cmake/compiled DESTINATION ${package_folder})
install(FILES LICENSE TYPE DOC)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_SKIP_INSTALL_ALL_DEPENDENCY ON) # nothing that is installed needs a build
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME hyperexpert-${PROJECT_VERSION})
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "^${PROJECT_SOURCE_DIR}/(\\\\.git|\\\\.venv|build|runs|third_party)/")
  include(CPack)
endif()
