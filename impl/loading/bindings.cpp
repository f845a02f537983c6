#include "assay/loading/bindings.h"

#include <array>

#include "assay/loading/shard.h"

namespace assay::python {
namespace {

// For comparing the shard arithmetic with Torch's. An axis is (size, coordinate, dim,
// split_factor).
py::tuple shard_ranges(const std::vector<int64_t>& shape,
                       const std::vector<std::array<int64_t, 4>>& axes, int64_t element_size) {
  std::vector<MeshAxis> mesh;
  mesh.reserve(axes.size());
  for (const auto& axis : axes) mesh.push_back({axis[0], axis[1], axis[2], axis[3]});
  const Shard shard(shape, mesh);
  py::list ranges;
  for (const Range& range : shard.byte_ranges(element_size)) {
    ranges.append(py::make_tuple(range.begin, range.end));
  }
  return py::make_tuple(shard.local_shape(), ranges);
}

}  // namespace

void log_loading(const char* level, const std::string& message) {
  if (const Group group = default_group(); group && group->getRank() != 0) return;
  import("logging").attr("getLogger")("torch_assay.loading").attr(level)("%s", printable(message));
}

py::str printable(const std::string& bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "backslashreplace");
}

std::string printable(const py::handle& value) {
  return py::str(value).attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

void require_recent_transformers() {
  constexpr const char* kLowest = "5.10.1";  // As in pyproject.toml.
  const py::object found = import("transformers").attr("__version__");
  const py::object parse = import("packaging.version").attr("parse");
  if (parse(found) >= parse(kLowest)) return;
  raise(PyExc_ImportError, c10::str("torch_assay: loading needs transformers ", kLowest,
                                    " or newer, got ", printable(found), "; upgrade it"));
}

std::pair<py::object, py::str> find_submodule(const py::object& module, const py::object& name) {
  const py::list parts = name.attr("split")(".");
  py::object owner = module;
  for (size_t i = 0; i + 1 < parts.size(); ++i) owner = owner.attr(parts[i]);
  return {owner, parts[parts.size() - 1]};
}

void reset_hf_initialized_flag(const py::object& module) {
  for (const py::handle each : module.attr("modules")()) {
    if (py::hasattr(each, "_is_hf_initialized")) each.attr("_is_hf_initialized") = false;
  }
}

void bind_loading(py::module_& module) {
  module.def("_find_submodule", &find_submodule, "module"_a, "name"_a,
             "_find_submodule(module, name)\n--\n\n"
             "The module that owns a dotted name, and the name's last part.");
  module.def("reset_hf_initialized_flag", &reset_hf_initialized_flag, "module"_a,
             "reset_hf_initialized_flag(module)\n--\n\n"
             "Let transformers initialise the module and its descendants again.");
  module.def("_shard_ranges", &shard_ranges);
  bind_meta_states(module);
  bind_model_loader(module);
  bind_weight_loader(module);
}

}  // namespace assay::python
