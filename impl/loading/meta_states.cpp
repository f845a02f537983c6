// Putting a module's tensors on the meta device, and taking them off it.
#include <unordered_map>
#include <vector>

#include "assay/loading/bindings.h"
#include "assay/python/define.h"

namespace assay::python {
namespace {

// The same kind of parameter, with the same attributes, and no memory.
py::object on_meta(const py::object& parameter) {
  const py::module_ torch = import("torch");
  const py::object plain = torch.attr("nn").attr("Parameter");
  const py::handle type = py::type::handle_of(parameter);
  const py::object data = parameter.attr("detach")().attr("to")("meta");
  const py::object requires_grad = parameter.attr("requires_grad");
  // A tensor subclass such as DTensor only poses as a Parameter.
  if (PyObject_IsSubclass(type.ptr(), plain.ptr()) != 1) return plain(data, requires_grad);
  py::object meta = torch.attr("Tensor").attr("_make_subclass")(type, data, requires_grad);
  meta.attr("__dict__").attr("update")(parameter.attr("__dict__"));
  return meta;
}

Scope init_empty_weights() {
  return Scope([]() -> Scope::Entered {
    const py::object module_type = import("torch.nn").attr("Module");
    const py::object before = module_type.attr("__dict__")["register_parameter"];
    const py::object register_parameter = module_type.attr("register_parameter");
    // One twin for each parameter keeps ties. The keys are weak, so real memory is freed at once.
    const py::object twins = import("torch.utils.weak").attr("WeakIdKeyDictionary")();
    const py::object is_lazy = import("torch.nn.parameter").attr("is_lazy");

    const auto register_empty = [=](const py::object& module, const py::object& name,
                                    const py::object& param) {
      register_parameter(module, name, param);
      if (param.is_none()) return;
      const py::object slots = module.attr("_parameters"), registered = slots[name];
      if (truthy(is_lazy(registered)) || truthy(registered.attr("is_meta"))) return;
      if (!twins.contains(registered)) twins[registered] = on_meta(registered);
      slots[name] = twins[registered];
    };
    define_method(module_type, "register_parameter", register_empty, "name"_a, "param"_a);
    return {[=](bool) { module_type.attr("register_parameter") = before; }};
  });
}

py::object materialize_meta_states(const py::object& module, const py::object& wanted) {
  const py::module_ torch = import("torch");
  const py::object device =
      wanted.is_none() ? torch.attr("get_default_device")() : torch.attr("device")(wanted);
  if (device.attr("type").cast<std::string>() == "meta") {
    raise(PyExc_AssertionError, "materialize_meta_states: needs a device other than meta");
  }
  struct Change {
    py::object slots, name, tensor;
  };
  std::vector<Change> changes;
  std::unordered_map<PyObject*, py::object> made;  // One new tensor for each old one keeps ties.
  for (const py::handle owner : module.attr("modules")()) {
    for (const bool parameters : {true, false}) {
      const py::object slots = owner.attr(parameters ? "_parameters" : "_buffers");
      for (const py::handle item : slots.attr("items")()) {
        const auto [name, tensor] = item.cast<std::pair<py::object, py::object>>();
        if (tensor.is_none() || !truthy(tensor.attr("is_meta"))) continue;
        py::object& real = made[tensor.ptr()];
        if (!real) real = torch.attr("empty_like")(tensor, "device"_a = device);
        if (const py::object type = torch.attr("nn").attr("Parameter");
            parameters && !py::isinstance(real, type)) {
          real = type(real, tensor.attr("requires_grad"));
        }
        changes.push_back({slots, name, real});
      }
    }
  }
  // Only now, so that running out of memory leaves the module as it was.
  for (const Change& change : changes) change.slots[change.name] = change.tensor;
  return module;
}

}  // namespace

void bind_meta_states(py::module_& module) {
  define_context_manager(module, "init_empty_weights", &init_empty_weights,
                         "init_empty_weights()\n--\n\n"
                         "Inside it, every module's parameters are made on the meta device.");
  module.def("materialize_meta_states", &materialize_meta_states, "module"_a,
             "device"_a = py::none(),
             "materialize_meta_states(module, device=None)\n--\n\n"
             "Give meta parameters and buffers uninitialised memory on `device`, keeping ties.");
}

}  // namespace assay::python
