// The helpers that take and return plain values: lists, names, sizes and paths.
#include <pybind11/stl.h>

#include <unistd.h>

#include <cerrno>

#include "assay/training/bindings.h"
#include "assay/training/training.h"

namespace assay::python {
namespace {

// Takes over what a function of Python's C API returned.
py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::string shown(const py::handle& value) { return py::repr(value).cast<std::string>(); }

// Accepts what `range` does.
std::int64_t count(const char* name, const py::object& value) {
  if (PyIndex_Check(value.ptr()) == 0) {
    raise(PyExc_TypeError,
          c10::str("round_robin: needs an integer for ", name, ", got ", shown(value)));
  }
  const Py_ssize_t number = PyNumber_AsSsize_t(value.ptr(), PyExc_OverflowError);
  if (number == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return number;
}

// An iterator has no length and may be endless, so it ends with the others.
void check_lengths(const char* what, const py::tuple& iterables) {
  std::optional<std::size_t> first;
  for (const py::handle iterable : iterables) {
    if (!py::hasattr(iterable, "__len__")) continue;
    const std::size_t length = py::len(iterable);
    if (!first) first = length;
    TORCH_CHECK_VALUE(length == *first, "multi_apply: needs ", what, " of one length, got ", *first,
                      " and ", length, "; slice them if the rest is to be dropped");
  }
}

py::tuple multi_apply(const py::object& func, const py::args& args, const py::kwargs& kwargs) {
  if (args.empty()) raise(PyExc_TypeError, "multi_apply: needs an iterable after func, got none");
  check_lengths("lists", args);
  const py::module_ builtins = import("builtins");
  const py::object each =
      kwargs.empty() ? func : import("functools").attr("partial")(func, **kwargs);
  const py::tuple rows(builtins.attr("map")(each, *args));
  check_lengths("results", rows);
  py::list columns;
  for (const py::handle column : builtins.attr("zip")(*rows)) {
    columns.append(checked(PySequence_List(column.ptr())));
  }
  return {columns};
}

std::vector<std::vector<std::int64_t>> share_requests(const py::object& num_reqs,
                                                      const py::object& num_workers) {
  const std::int64_t workers = count("num_workers", num_workers);
  return round_robin(count("num_reqs", num_reqs), workers);
}

at::ScalarType named_dtype(const py::object& name) {
  if (!py::isinstance<py::str>(name)) {
    raise(PyExc_ValueError, "dtype_from_string: needs a dtype's name, got " + shown(name));
  }
  const py::bytes text(checked(PyUnicode_AsEncodedString(name.ptr(), "utf-8", "backslashreplace")));
  return dtype_from_string(std::string_view(text));
}

bool is_int64(const py::object& value) {
  if (PyLong_CheckExact(value.ptr()) == 0) return false;
  int overflow = 0;
  PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  return overflow == 0;
}

py::object compute_grad_accum(const py::object& global_bs, const py::object& bs) {
  const py::module_ dist = import("torch.distributed");
  const bool grouped = truthy(dist.attr("is_available")()) && truthy(dist.attr("is_initialized")());
  const std::int64_t world = grouped ? dist.attr("get_world_size")().cast<std::int64_t>() : 1;
  const auto needs = [&](const char* what) {
    return c10::str("compute_grad_accum_to_match_global_bs: needs ", what,
                    ", got global_bs=", shown(global_bs), ", bs=", shown(bs), " and ", world,
                    " rank(s)");
  };
  const py::int_ zero(0);
  if (global_bs <= zero || bs <= zero) raise(PyExc_ValueError, needs("positive sizes"));

  if (is_int64(global_bs) && is_int64(bs)) {
    const auto steps =
        accumulation_steps(global_bs.cast<std::int64_t>(), bs.cast<std::int64_t>(), world);
    if (steps) return py::int_(*steps);
  } else {
    // Other numbers, such as a float from a YAML file, keep their own arithmetic and result type.
    const py::object per_step = bs * py::int_(world);
    if (!truthy(checked(PyNumber_Remainder(global_bs.ptr(), per_step.ptr())))) {
      return checked(PyNumber_FloorDivide(global_bs.ptr(), per_step.ptr()));
    }
  }
  raise(PyExc_AssertionError, needs("global_bs to be a multiple of bs times the ranks"));
}

py::object is_local(const py::object& path) {
  const py::module_ os = import("os");
  try {
    os.attr("stat")(path);
  } catch (const py::error_already_set& error) {
    // isdir would call a forbidden folder a hub's name. A hub's name is itself forbidden where the
    // working directory is, as under `sudo -u`.
    if (error.matches(PyExc_PermissionError) &&
        (truthy(os.attr("path").attr("isabs")(path)) || eaccess(".", X_OK) == 0)) {
      throw;
    }
  }
  return os.attr("path").attr("isdir")(path);
}

// A file's name is bytes, which need not be UTF-8.
std::string encode_path(const py::object& text) {
  return py::bytes(checked(PyUnicode_EncodeFSDefault(text.ptr())));
}

py::object decode_path(const std::filesystem::path& path) {
  return checked(PyUnicode_DecodeFSDefault(path.c_str()));
}

py::tuple get_checkpoint_path(const py::object& output_dir, const py::object& checkpoint_prefix,
                              const py::object& complete) {
  const py::object absolute = import("os.path").attr("abspath")(output_dir);
  if (!py::isinstance<py::str>(absolute)) {
    raise(PyExc_TypeError,
          "get_checkpoint_path: needs a str or a path made of one, got " + shown(output_dir));
  }
  const std::filesystem::path folder = encode_path(absolute);
  const std::string prefix = encode_path(py::str("{}").format(checkpoint_prefix));
  const bool only_complete = truthy(complete);
  bool finished = false;
  std::optional<std::filesystem::path> latest;
  try {
    const py::gil_scoped_release unlocked;  // A network file system can take seconds.
    finished = holds_final_model(folder, prefix);
    if (!finished) latest = latest_checkpoint(folder, prefix, only_complete);
  } catch (const std::filesystem::filesystem_error& error) {
    const py::object culprit = error.path1().empty() ? absolute : decode_path(error.path1());
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, culprit.ptr());
    throw py::error_already_set();
  }
  if (finished) return py::make_tuple(absolute, false);
  if (!latest) return py::make_tuple(py::none(), true);
  return py::make_tuple(decode_path(*latest), true);
}

}  // namespace

void bind_values(py::module_& module) {
  module.def("multi_apply", &multi_apply, "func"_a,
             "multi_apply(func, *args, **kwargs)\n--\n\n"
             "Map `func` over lists of one length, passing `kwargs` each time.\n"
             "Returns a tuple with one list for each of its outputs.");
  module.def("round_robin", &share_requests, "num_reqs"_a, "num_workers"_a,
             "round_robin(num_reqs, num_workers)\n--\n\n"
             "A list of request indices for each worker, dealt out in turn.");
  module.def("dtype_from_string", &named_dtype, "dtype_str"_a,
             "dtype_from_string(dtype_str)\n--\n\n"
             "The dtype named 'bfloat16', 'float16' or 'float32'.");
  module.def("compute_grad_accum_to_match_global_bs", &compute_grad_accum, "global_bs"_a, "bs"_a,
             "compute_grad_accum_to_match_global_bs(global_bs, bs)\n--\n\n"
             "How many steps of `bs` samples on every rank make a batch of `global_bs`.");
  module.def("is_local", &is_local, "model_name_or_path"_a,
             "is_local(model_name_or_path)\n--\n\n"
             "Whether it names a folder, rather than a model on a hub.");
  module.def("get_checkpoint_path", &get_checkpoint_path, "output_dir"_a,
             "checkpoint_prefix"_a = "checkpoint", py::kw_only(), "complete"_a = false,
             "get_checkpoint_path(output_dir, checkpoint_prefix='checkpoint', *, complete=False)"
             "\n--\n\n"
             "Where to resume from, and whether to go on training: (output_dir, False) if it\n"
             "holds the final model, or else (its latest checkpoint or None, True). In a\n"
             "Trainer's run, or with `complete`, only a whole checkpoint of a Trainer counts.");
}

}  // namespace assay::python
