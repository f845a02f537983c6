#include <torch/csrc/Exceptions.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "assay/kernel/isa.h"
#include "assay/operator/choice.h"
#include "assay/python/define.h"

namespace assay::python {

// Each family fills a submodule of torch_assay._C. A docstring starts with the signature, as in
// "name(a, b=1)\n--\n\nText", which is where `inspect.signature` finds it.
void bind_grads(py::module_& module);
void bind_loading(py::module_& module);
void bind_logits(py::module_& module);
void bind_lora(py::module_& module);
void bind_modules(py::module_& module);
void bind_sampling(py::module_& module);
void bind_stats(py::module_& module);
void bind_training(py::module_& module);

Group core_group(const py::handle& group) {
  return c10d::resolve_process_group(group.attr("group_name").cast<std::string>());
}

Group default_group() {
  const py::module_ dist = import("torch.distributed");
  if (!truthy(dist.attr("is_available")()) || !truthy(dist.attr("is_initialized")())) return {};
  return core_group(dist.attr("group").attr("WORLD"));
}

// Loading this module loads the core library, which registers torch.ops.assay.
PYBIND11_MODULE(_C, module) {
  py::options options;
  options.disable_function_signatures();
  // TORCH_CHECK_VALUE becomes ValueError, and so on, as in Torch's own functions.
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(std::current_exception());
    }
  });

  run_collectives_with([](c10::function_ref<void()> collective) {
    std::optional<py::gil_scoped_release> others_may_run;
    if (PyGILState_Check() != 0) others_may_run.emplace();
    collective();
  });

  module.def("tuned_kernels_enabled", &tuned_kernels_enabled,
             "tuned_kernels_enabled()\n--\n\n"
             "Whether operators use their tuned kernels rather than their ATen versions.");
  module.def("enable_tuned_kernels", &enable_tuned_kernels, "enabled"_a,
             "enable_tuned_kernels(enabled)\n--\n\n"
             "Choose the tuned kernels or the ATen versions, for the whole process.");
  module.def("built_with_cuda", &built_with_cuda,
             "built_with_cuda()\n--\n\nWhether the CUDA kernels were compiled.");
  module.def("cpu_instruction_set", &cpu_instruction_set,
             "cpu_instruction_set()\n--\n\n"
             "The instruction set that the CPU kernels use on this machine.");

  Scope::bind(module);
  for (const auto& [name, bind] : {std::pair{"grads", &bind_grads},
                                   {"loading", &bind_loading},
                                   {"logits", &bind_logits},
                                   {"lora", &bind_lora},
                                   {"modules", &bind_modules},
                                   {"sampling", &bind_sampling},
                                   {"stats", &bind_stats},
                                   {"training", &bind_training}}) {
    py::module_ family = module.def_submodule(name);
    bind(family);
  }
}

}  // namespace assay::python
