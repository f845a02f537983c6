// The helpers that act on the process itself: its garbage collector and its output.
#include "assay/python/define.h"
#include "assay/training/bindings.h"

namespace assay::python {
namespace {

// Returns whether the collector was on.
bool switch_collector(bool on) { return (on ? PyGC_Enable() : PyGC_Disable()) != 0; }

Scope gc_context(const py::object& enable) {
  return Scope([enable]() -> Scope::Entered {
    const bool before = switch_collector(truthy(enable));
    return {[before](bool) { switch_collector(before); }};
  });
}

// The launcher's variables say where a process is even before it has a process group.
py::int_ launcher_variable(const char* name, int otherwise) {
  py::object text = import("os").attr("environ").attr("get")(name, otherwise);
  try {
    return {text};
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    raise(PyExc_ValueError, c10::str("printing by rank: needs an integer in ", name, ", got ",
                                     py::repr(text).cast<std::string>()));
  }
}

template <bool kEveryRank>
py::object print_by_rank(const py::args& args, const py::kwargs& kwargs) {
  // Ranks that torch.multiprocessing spawned have a process group, and no such variables.
  const Group group = default_group();
  const py::int_ rank = launcher_variable("RANK", group ? group->getRank() : 0);
  const py::int_ world = launcher_variable("WORLD_SIZE", world_size(group));
  const py::object print = import("builtins").attr("print");
  if (world <= py::int_(1)) return print(*args, **kwargs);
  if (!kEveryRank && truthy(rank)) return py::none();
  return print(py::str("[dist-{}-of-{}]").format(rank, world), *args, **kwargs);
}

}  // namespace

void bind_process(py::module_& module) {
  define_context_manager(module, "gc_context", &gc_context, "enable"_a = false,
                         "gc_context(enable=False)\n--\n\n"
                         "Switch the garbage collector on or off, and back afterwards.");
  module.def("rprint", &print_by_rank<true>,
             "rprint(*args, **kwargs)\n--\n\n"
             "`print`, led by this process's RANK where WORLD_SIZE is above 1.");
  module.def("mprint", &print_by_rank<false>,
             "mprint(*args, **kwargs)\n--\n\n`rprint` on rank 0, and nothing on the others.");
}

}  // namespace assay::python
