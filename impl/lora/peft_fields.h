#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <string>
#include <vector>

#include "assay/operator/tensors.h"
#include "assay/python/lookup.h"

// Reading one of PEFT's LoRA layers without running Python code.
namespace assay::python {

using Names = std::vector<std::string>;

inline py::str norm_key(const std::string& adapter) { return {adapter + "-weight_norm"}; }

// Importing a loaded module again is slow next to merging a small layer.
inline py::module_ peft() {
  constexpr const char* kName = "peft.tuners.lora.layer";
  const py::handle loaded = loaded_module(kName);
  return loaded ? py::reinterpret_borrow<py::module_>(loaded) : import(kName);
}

inline py::object child(const py::handle& module, const py::handle& name) {
  return module.attr("_modules"_name)[name];
}

inline py::object base_of(const py::handle& module) {
  py::object base = child(module, "base_layer"_name);
  while (base.attr("_modules"_name).contains("base_layer"_name))
    base = child(base, "base_layer"_name);
  return base;
}

inline bool flag(const py::handle& module, const py::handle& flags, const std::string& adapter) {
  return truthy(module.attr(flags).attr("get"_name)(adapter));
}

// The memory of a module's own parameter if the core can work on it, and otherwise undefined. As
// with `.data`, autograd does not see changes to it.
inline at::Tensor plain_parameter(const py::handle& module, const py::handle& name) {
  const py::object parameter = module.attr("_parameters"_name).attr("get"_name)(name);
  if (!THPVariable_CheckExact(parameter.ptr())) return {};
  const at::Tensor& tensor = THPVariable_Unpack(parameter.ptr());
  const bool plain =
      is_kernel_dtype(tensor.scalar_type()) && tensor.layout() == at::kStrided && !tensor.is_meta();
  return plain ? tensor.variable_data() : at::Tensor();
}

inline Names merged_names(const py::handle& module) {
  return module.attr("merged_adapters"_name).cast<Names>();
}

}  // namespace assay::python
