#include <pybind11/pybind11.h>

#include "assay/kernel/isa.h"
#include "assay/operator/choice.h"

namespace py = pybind11;

// Loading this module loads the core library, which registers torch.ops.assay.
PYBIND11_MODULE(_C, module) {
  module.def("tuned_kernels_enabled", &assay::tuned_kernels_enabled,
             "Whether operators use their tuned kernels rather than their ATen versions.");
  module.def("enable_tuned_kernels", &assay::enable_tuned_kernels, py::arg("enabled"),
             "Choose the tuned kernels or the ATen versions, for the whole process.");
  module.def("built_with_cuda", &assay::built_with_cuda, "Whether the CUDA kernels were compiled.");
  module.def("cpu_instruction_set", &assay::cpu_instruction_set,
             "The instruction set that the CPU kernels use on this machine.");
}
