# The package's compiled part. scikit-build-core runs this for `pip install`.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(nlohmann_json QUIET)
if(NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "The Python package needs nlohmann/json: install nlohmann-json3-dev")
endif()

nanobind_add_module(_engine NOMINSIZE NB_SUPPRESS_WARNINGS engine.cpp)
target_link_libraries(_engine PRIVATE hyperexpert::hyperexpert Threads::Threads)
install(TARGETS _engine LIBRARY DESTINATION hyperexpert)

if(HYPEREXPERT_HAS_NVCC)
  nanobind_add_module(_engine_cuda NOMINSIZE NB_SUPPRESS_WARNINGS engine_cuda.cpp)
  target_link_libraries(_engine_cuda PRIVATE Threads::Threads)
  hyperexpert_use_nvcc(_engine_cuda)
  target_compile_options(_engine_cuda PRIVATE --threads=4) # architectures side by side
  set_target_properties(_engine_cuda PROPERTIES CUDA_VISIBILITY_PRESET hidden
                                                INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _engine_cuda LIBRARY DESTINATION hyperexpert)
endif()
