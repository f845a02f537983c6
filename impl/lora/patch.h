#pragma once

#include <functional>
#include <memory>

#include "assay/python/lookup.h"

namespace assay::python {

// Overrides a method on one object. Patches stack: the latest that is in force takes the call, and
// they may end in any order. When the last has ended, the object's __dict__ is as it was. A copy or
// a pickle of the object has no patches.
class Patch {
 public:
  struct Call {
    py::handle self;
    py::object own;    // The method as it is without any patch.
    py::object outer;  // The method as it is without this patch.
    py::args args;
    py::kwargs kwargs;
  };
  using Body = std::function<py::object(const Call&)>;
  using Condition = bool (*)(const py::handle& self);

  // `name` is interned. It is in force until `end`, and only while `condition` holds, if there is
  // one.
  static std::shared_ptr<Patch> install(const py::handle& self, const py::handle& name, Body body,
                                        Condition condition = nullptr);
  void end(const py::handle& self);

  // Removes the latest patches of that method, as far as they are no longer in force.
  static void sweep(const py::handle& self, const py::handle& name);

  static void bind(py::module_& module);

 private:
  static py::object state_without_patches(const Call& call);

  // It holds no reference to the object.
  py::object call(const py::handle& self, const py::args& args, const py::kwargs& kwargs) const;
  bool in_force(const py::handle& self) const;

  py::handle name_;
  Body body_;
  Condition condition_ = nullptr;
  py::object below_;    // The patch before this one, if any.
  py::object foreign_;  // What __dict__ held before any patch, if anything.
};

}  // namespace assay::python
