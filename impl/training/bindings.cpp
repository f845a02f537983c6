#include "assay/training/bindings.h"

namespace assay::python {

void bind_training(py::module_& module) {
  bind_accelerator(module);
  bind_process(module);
  bind_profiling(module);
  bind_trainer(module);
  bind_values(module);
}

}  // namespace assay::python
