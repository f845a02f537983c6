// Dotted attribute paths that see through data-parallel wrappers.
#include "assay/modules/bindings.h"
#include "assay/modules/tree.h"

namespace assay::python {
namespace {

// A program that has loaded mmcv may have registered wrappers of its own there.
bool is_registered_wrapper(const py::object& value) {
  const py::handle mmcv = loaded_module("mmcv.parallel");
  return mmcv && py::hasattr(mmcv, "is_module_wrapper") &&
         truthy(mmcv.attr("is_module_wrapper")(value));
}

// FSDP2 is not here because it wraps nothing: it changes the module's class.
py::object unwrapped(const py::object& value) {
  const bool wraps = is_instance_of(value, "torch.nn.parallel", "DistributedDataParallel") ||
                     is_instance_of(value, "torch.nn.parallel", "DataParallel") ||
                     is_instance_of(value, "torch.distributed.fsdp", "FullyShardedDataParallel") ||
                     is_registered_wrapper(value);
  return wraps ? py::object(value.attr("module")) : value;
}

// Without a `fallback`, a missing part raises AttributeError.
py::object follow(const py::object& root, const py::object& path, const py::object& fallback = {}) {
  py::object value = root;
  for (const py::handle name : path.attr("split")(".")) {
    const py::object owner = unwrapped(value);
    value = py::reinterpret_steal<py::object>(PyObject_GetAttr(owner.ptr(), name.ptr()));
    if (value) continue;
    if (!fallback || PyErr_ExceptionMatches(PyExc_AttributeError) == 0) {
      throw py::error_already_set();
    }
    PyErr_Clear();
    return fallback;
  }
  return value;
}

// The object that holds a path's last part, and that part.
std::pair<py::object, py::object> owner_and_name(const py::object& root, const py::object& path) {
  const py::tuple parts = path.attr("rpartition")(".");
  const py::object parents = parts[0];
  return {unwrapped(truthy(parents) ? follow(root, parents) : root), parts[2]};
}

py::object rgetattr(const py::object& root, const py::object& path, const py::args& fallback) {
  if (fallback.size() > 1) {
    raise(PyExc_TypeError, c10::str("rgetattr: takes one default at most, got ", fallback.size()));
  }
  return fallback.empty() ? follow(root, path) : follow(root, path, fallback[0]);
}

void rsetattr(const py::object& root, const py::object& path, const py::object& value) {
  const auto [owner, name] = owner_and_name(root, path);
  py::setattr(owner, name, value);
}

bool rhasattr(const py::object& root, const py::object& path) {
  return !follow(root, path, py::none()).is_none();
}

void rdelattr(const py::object& root, const py::object& path) {
  const auto [owner, name] = owner_and_name(root, path);
  py::delattr(owner, name);
}

}  // namespace

void bind_attributes(py::module_& module) {
  module.def("rgetattr", &rgetattr, "obj"_a, "attr"_a,
             "rgetattr(obj, attr, *args)\n--\n\n"
             "`getattr` along a dotted path, through DataParallel, DDP and FSDP wrappers.\n"
             "A third argument is the result when any part of the path is missing.");
  module.def("rsetattr", &rsetattr, "obj"_a, "attr"_a, "val"_a,
             "rsetattr(obj, attr, val)\n--\n\n`setattr` at the end of a path, as in `rgetattr`.");
  module.def("rhasattr", &rhasattr, "obj"_a, "attr"_a,
             "rhasattr(obj, attr)\n--\n\n"
             "Whether a path, as in `rgetattr`, leads to something other than None.");
  module.def("rdelattr", &rdelattr, "obj"_a, "attr"_a,
             "rdelattr(obj, attr)\n--\n\n`delattr` at the end of a path, as in `rgetattr`.");
}

}  // namespace assay::python
