#include "assay/lora/patch.h"

namespace assay::python {
namespace {

py::object bound(const py::handle& function, const py::handle& self) {
  PyObject* method = PyMethod_New(function.ptr(), self.ptr());
  if (method == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(method);
}

py::object entry(const py::dict& attributes, const py::handle& name) {
  return py::reinterpret_borrow<py::object>(PyDict_GetItem(attributes.ptr(), name.ptr()));
}

// The Patch behind an attribute, or null.
py::object patch_of(const py::object& attribute) {
  if (!attribute || !PyMethod_Check(attribute.ptr())) return {};
  auto function = py::reinterpret_borrow<py::object>(PyMethod_GET_FUNCTION(attribute.ptr()));
  return py::isinstance<Patch>(function) ? function : py::object();
}

bool has_other_patches(const py::handle& self) {
  int patches = 0;
  for (const auto& [name, value] : py::dict(self.attr("__dict__"_name))) {
    patches += patch_of(py::reinterpret_borrow<py::object>(value)) ? 1 : 0;
  }
  return patches > 1;
}

}  // namespace

py::object Patch::state_without_patches(const Call& call) {
  py::object state = call.own();
  if (!py::isinstance<py::dict>(state)) return state;
  py::dict plain;
  for (const auto& [name, value] : py::dict(state)) {
    auto kept = py::reinterpret_borrow<py::object>(value);
    if (const py::object patch = patch_of(kept)) kept = patch.cast<const Patch&>().foreign_;
    if (kept) plain[name] = kept;
  }
  return plain;
}

std::shared_ptr<Patch> Patch::install(const py::handle& self, const py::handle& name, Body body,
                                      Condition condition) {
  const py::dict attributes = self.attr("__dict__"_name);
  const py::object before = entry(attributes, name);
  auto patch = std::make_shared<Patch>();
  patch->name_ = name;
  patch->body_ = std::move(body);
  patch->condition_ = condition;
  patch->below_ = patch_of(before);
  patch->foreign_ = patch->below_ ? patch->below_.cast<const Patch&>().foreign_ : before;
  attributes[name] = bound(py::cast(patch), self);
  if (!patch_of(entry(attributes, "__getstate__"_name)))
    install(self, "__getstate__"_name, state_without_patches, has_other_patches);
  return patch;
}

void Patch::end(const py::handle& self) {
  body_ = {};
  sweep(self, name_);
}

void Patch::sweep(const py::handle& self, const py::handle& name) {
  const py::dict attributes = self.attr("__dict__"_name);
  while (const py::object top = patch_of(entry(attributes, name))) {
    const auto& patch = top.cast<const Patch&>();
    if (patch.in_force(self)) return;
    if (patch.below_) {
      attributes[name] = bound(patch.below_, self);
    } else if (patch.foreign_) {
      attributes[name] = patch.foreign_;
    } else {
      attributes.attr("pop"_name)(name);
    }
  }
  if (!name.is("__getstate__"_name)) sweep(self, "__getstate__"_name);
}

bool Patch::in_force(const py::handle& self) const {
  return body_ && (condition_ == nullptr || condition_(self));
}

py::object Patch::call(const py::handle& self, const py::args& args,
                       const py::kwargs& kwargs) const {
  const py::object own = foreign_ ? foreign_ : bound(py::type::handle_of(self).attr(name_), self);
  const py::object outer = below_ ? bound(below_, self) : own;
  if (!in_force(self)) return outer(*args, **kwargs);
  const Body body = body_;  // The call may end this patch.
  return body({self, own, outer, args, kwargs});
}

void Patch::bind(py::module_& module) {
  py::class_<Patch, std::shared_ptr<Patch>>(module, "_Patch").def("__call__", &Patch::call);
}

}  // namespace assay::python
