// hyperexpert._engine_cuda: fitting on a GPU. It is a module of its own, so that work on a CPU
// loads no CUDA library.

#include <hyperexpert/cuda.hpp>

#include "layer.hpp"
#include "model_jobs.hpp"

NB_MODULE(_engine_cuda, engine) {
  nb::module_::import_("hyperexpert._engine");  // for its Cache, WidthCosts and Error
  hx::allow_tf32(true);  // more bits than the bfloat16 in which a GPU runs most teachers
  engine.def("use_device", [](int index) {
    hx::set_cuda_device(index);
    bindings::gpu_index = index;
  });
  engine.def("release_memory", hx::release_cuda_memory);
  bindings::bind_layer<hx::CublasGpu>(engine);
  bindings::bind_model_jobs<hx::CublasGpu>(engine);
}
