#include "assay/loading/conversion.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace assay::python {
namespace {

std::string keys_text(const Sources& sources) {
  std::vector<std::string> keys;
  keys.reserve(sources.size());
  for (const Source& source : sources) keys.push_back(source.key);
  return names_text(keys);
}

void check_shape(const Weight& weight, const Sources& sources, const std::vector<int64_t>& shape) {
  if (shape == weight.shape) return;
  const std::string from =
      sources.front().key == weight.name() ? "" : " (from " + keys_text(sources) + ")";
  throw CheckpointError(c10::str("'", weight.name(), "' has shape ", shape_text(weight.shape),
                                 " in the model and ", shape_text(shape), " in the checkpoint",
                                 from));
}

// The conversions that only place stored tensors side by side, and so can be read shard by shard.
struct Assembly {
  std::optional<int64_t> stack_dim, concatenate_dim;
};

std::optional<Assembly> assembly_of(const Sources& sources) {
  const Weight& weight = *sources.front().match.weight;
  const py::object& converter = sources.front().match.converter;
  const auto dim_of = [&](const py::handle& operation) {
    return at::maybe_wrap_dim(operation.attr("dim").cast<int64_t>(), std::ssize(weight.shape));
  };
  Assembly assembly;
  bool is_first = true;
  bool possible = py::len(converter.attr("target_patterns")) == 1;
  for (const py::handle operation : converter.attr("operations")) {
    const std::string name = py::str(py::type::handle_of(operation).attr("__name__"));
    if (name == "MergeModulelist" && is_first) {
      assembly.stack_dim = dim_of(operation);
    } else if (name == "Concatenate" && !assembly.concatenate_dim) {
      assembly.concatenate_dim = dim_of(operation);
    } else {
      // This transposition applies only to a tensor that does not fit as it is.
      possible &= name == "Transpose" && truthy(operation.attr("check_dims")) &&
                  sources.size() == 1 && sources.front().shape() == weight.shape;
    }
    is_first = false;
  }
  if (!possible) return std::nullopt;
  return assembly;
}

std::vector<Piece> assemble(const Weight& weight, Sources sources) {
  const auto [stack_dim, concatenate_dim] = assembly_of(sources).value_or(Assembly{});
  std::ranges::stable_sort(sources, {}, [](const Source& source) { return source.match.pattern; });
  const auto mismatch = [&] {
    return CheckpointError(c10::str("'", weight.name(), "' of shape ", shape_text(weight.shape),
                                    " cannot be put together from ", keys_text(sources),
                                    ": some are absent or differ in shape"));
  };

  std::vector<Piece> pieces;
  std::vector<int64_t> total;
  // A block is what gets concatenated: the stack of one pattern's tensors, or else one tensor.
  for (size_t begin = 0, end = 0; begin < sources.size(); begin = end) {
    const Source& first = sources[begin];
    end = begin + 1;
    while (stack_dim && end < sources.size() && sources[end].match.pattern == first.match.pattern) {
      if (sources[end++].shape() != first.shape()) throw mismatch();
    }
    std::vector<int64_t> block = first.shape();
    if (block.size() + (stack_dim ? 1 : 0) != weight.shape.size()) throw mismatch();
    if (stack_dim) block.insert(block.begin() + *stack_dim, static_cast<int64_t>(end - begin));

    int64_t offset = 0;
    if (begin == 0) {
      total = block;
    } else {
      if (!concatenate_dim) throw mismatch();
      offset = std::exchange(total[*concatenate_dim], block[*concatenate_dim]);
      if (total != block) throw mismatch();
      total[*concatenate_dim] += offset;
    }
    for (size_t index = begin; index < end; ++index) {
      Piece& piece = pieces.emplace_back(Piece{sources[index].tensor, {}});
      if (stack_dim) {
        const int64_t at =
            static_cast<int64_t>(index - begin) + (stack_dim == concatenate_dim ? offset : 0);
        piece.box.emplace_back(*stack_dim, Range{at, at + 1});
      }
      if (concatenate_dim && concatenate_dim != stack_dim) {
        piece.box.emplace_back(*concatenate_dim, Range{offset, offset + block[*concatenate_dim]});
      }
    }
  }
  check_shape(weight, sources, total);
  return pieces;
}

using Tensors = std::map<std::string, at::Tensor>;

// As from_pretrained does it: a converter of its own for each name, given tensors that already have
// the model's dtype.
Tensors run_converter(const py::object& model, const Sources& sources, bool shapes_only) {
  const KeyMatch& first = sources.front().match;
  const py::object converter = import("copy").attr("deepcopy")(first.converter);
  for (const Source& source : sources) {
    const py::cpp_function read([&source, shapes_only, dtype = first.weight->dtype] {
      return shapes_only ? at::empty(source.shape(), at::device(at::kMeta).dtype(dtype))
                         : source.tensor->whole().to(dtype);
    });
    const py::object pattern = converter.attr("source_patterns")[py::int_(source.match.pattern)];
    converter.attr("add_tensor")(first.name, source.key, pattern, read);
  }
  const py::dict converted =
      converter.attr("convert")(first.name, "model"_a = model, "config"_a = model.attr("config"));
  Tensors tensors;
  for (const auto [name, value] : converted) {
    const py::handle tensor =
        py::isinstance<py::list>(value) ? PyList_GetItem(value.ptr(), 0) : value;
    tensors[py::str(name)] = tensor.cast<at::Tensor>();
  }
  return tensors;
}

}  // namespace

bool is_assembly(const Sources& sources) { return assembly_of(sources).has_value(); }

Sources convert_whole(const ModelState& state, const Sources& sources,
                      std::deque<CheckpointTensor>& results) {
  const std::string keys = keys_text(sources);
  Tensors shapes;
  try {
    shapes = run_converter(state.root(), sources, true);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw CheckpointError(c10::str("'", sources.front().match.name, "' cannot be converted from ",
                                   keys, ": ", printable(error.value())));
  }
  // One run gives all the results, and each is let go once it has been handed out.
  const auto waiting = std::make_shared<Tensors>();
  const auto inputs = std::make_shared<const Sources>(sources);
  Sources converted;
  for (const auto& [name, shape] : shapes) {
    Weight* weight = state.find(name);
    if (weight == nullptr) continue;
    const auto load = [&state, inputs, waiting, wanted = name] {
      if (!waiting->contains(wanted)) *waiting = run_converter(state.root(), *inputs, false);
      at::Tensor result = std::move(waiting->extract(wanted).mapped());
      std::erase_if(*waiting, [&](const auto& entry) { return !state.find(entry.first); });
      return result;
    };
    results.push_back({{nullptr, 0, shape.scalar_type(), shape.sizes().vec()}, load});
    converted.push_back({keys, &results.back(), {name, weight, {}, 0}});
  }
  return converted;
}

std::vector<Piece> pieces_of(const Weight& weight, const Sources& sources) {
  const py::object& converter = sources.front().match.converter;
  const auto differs = [&](const Source& source) { return !source.match.converter.is(converter); };
  if (std::ranges::any_of(sources, differs)) {
    throw CheckpointError(
        c10::str("'", weight.name(), "' is stored in more than one form: ", keys_text(sources)));
  }
  if (converter) return assemble(weight, sources);
  check_shape(weight, sources, sources.front().shape());
  return {Piece{sources.front().tensor, {}}};
}

}  // namespace assay::python
