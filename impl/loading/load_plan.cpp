#include "assay/loading/load_plan.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <set>

#include "assay/loading/key_matcher.h"

namespace assay::python {
namespace {

struct Source {
  std::string key;
  const CheckpointTensor* tensor = nullptr;
  KeyMatch match;

  const std::vector<int64_t>& shape() const { return tensor->stored.shape; }
};

using Sources = std::vector<Source>;
using Matches = std::unordered_map<const Weight*, Sources>;

std::string keys_text(const Sources& sources) {
  std::vector<std::string> keys;
  keys.reserve(sources.size());
  for (const Source& source : sources) keys.push_back(source.key);
  return names_text(keys);
}

// A key of the same module with a name such as `weight_scale_inv`, `scale` or `weight._scale`.
const std::string* scale_beside(const std::string& key, const std::set<std::string>& unused) {
  const std::string module = key.substr(0, key.rfind('.') + 1);
  for (auto other = unused.lower_bound(module); other != unused.end() && other->starts_with(module);
       ++other) {
    const bool is_beside =
        other->starts_with(key) || other->find('.', module.size()) == std::string::npos;
    if (is_beside && other->find("scale", module.size()) != std::string::npos) return &*other;
  }
  return nullptr;
}

void check_dtype(const Weight& weight, const Source& source, const std::set<std::string>& unused) {
  const at::ScalarType stored = source.tensor->stored.dtype;
  const at::ScalarType held = THPVariable_Unpack(weight.tensor.ptr()).scalar_type();
  if (stored == at::ScalarType::Undefined || stored == at::ScalarType::Float4_e2m1fn_x2) {
    throw CheckpointError(c10::str("'", source.key, "' is stored in 4 or 6 bits, which Torch ",
                                   "cannot convert to ", held));
  }
  // Masks were once saved as floats, so a buffer may be narrowed to an integer.
  if ((at::isComplexType(stored) && !at::isComplexType(held)) ||
      (weight.is_parameter && at::isFloatingType(stored) && at::isIntegralType(held, true))) {
    throw CheckpointError(c10::str("'", source.key, "' is ", stored, " in the checkpoint and ",
                                   held, " in the model"));
  }
  if (weight.is_parameter && at::isIntegralType(stored, true) && !at::isIntegralType(held, true)) {
    throw CheckpointError(c10::str("'", source.key, "' is ", stored, " in the checkpoint and ",
                                   held, " in the model; dequantise a quantised checkpoint first"));
  }
  if (!at::isFloat8Type(stored)) return;
  if (const std::string* scale = scale_beside(source.key, unused)) {
    throw CheckpointError(c10::str("'", source.key, "' is ", stored,
                                   " and the model has no use for '", *scale,
                                   "'; dequantise a quantised checkpoint first"));
  }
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

Assembly assembly_of(const Weight& weight, const Sources& sources) {
  const py::object& converter = sources.front().match.converter;
  const auto dim_of = [&](const py::handle& operation) {
    return at::maybe_wrap_dim(operation.attr("dim").cast<int64_t>(), std::ssize(weight.shape));
  };
  Assembly assembly;
  std::vector<std::string> names;
  bool possible = py::len(converter.attr("target_patterns")) == 1;
  for (const py::handle operation : converter.attr("operations")) {
    const std::string& name =
        names.emplace_back(py::type::handle_of(operation).attr("__name__").cast<std::string>());
    if (name == "MergeModulelist" && names.size() == 1) {
      assembly.stack_dim = dim_of(operation);
    } else if (name == "Concatenate" && !assembly.concatenate_dim) {
      assembly.concatenate_dim = dim_of(operation);
    } else {
      // This transposition applies only to a tensor that does not fit as it is.
      possible &= name == "Transpose" && truthy(operation.attr("check_dims")) &&
                  sources.size() == 1 && sources.front().shape() == weight.shape;
    }
  }
  if (!possible) {
    throw CheckpointError(c10::str("'", weight.name(), "' needs the conversion ",
                                   c10::Join(" + ", names), " of ", keys_text(sources),
                                   ", which cannot be read shard by shard; convert it with "
                                   "save_pretrained(save_original_format=False)"));
  }
  return assembly;
}

std::vector<Piece> assemble(const Weight& weight, Sources sources) {
  const auto [stack_dim, concatenate_dim] = assembly_of(weight, sources);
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

at::Tensor stretch_of(const CheckpointTensor& tensor, int64_t begin, int64_t length) {
  if (tensor.mapped.defined()) {
    return tensor.mapped.reshape(-1).narrow(0, begin, length).clone(at::MemoryFormat::Contiguous);
  }
  StoredTensor stretch = tensor.stored;
  stretch.offset += begin * static_cast<int64_t>(at::elementSize(stretch.dtype));
  stretch.shape = {length};
  return read_tensor(stretch);
}

// Reads both in full if they are equal: a sample would miss a head with a few retrained rows.
bool same_values(const CheckpointTensor& a, const CheckpointTensor& b) {
  if (a.stored.shape != b.stored.shape) return false;
  const bool same_dtype = a.stored.dtype == b.stored.dtype;
  if (same_dtype && a.mapped.defined() && b.mapped.defined() && a.mapped.is_set_to(b.mapped))
    return true;
  const auto comparable = [&](const at::Tensor& values) {
    return same_dtype ? values.view(at::kByte) : values.to(at::kComplexDouble);
  };
  constexpr int64_t kLength = 1 << 20;
  const int64_t elements = c10::multiply_integers(a.stored.shape);
  for (int64_t begin = 0; begin < elements; begin += kLength) {
    const int64_t length = std::min(kLength, elements - begin);
    if (!at::equal(comparable(stretch_of(a, begin, length)),
                   comparable(stretch_of(b, begin, length))))
      return false;
  }
  return true;
}

// Of several keys for one tensor, the one for the tie's source wins, then the one spelt exactly.
// Another that differs from it gets a weight of its own, if the tie is one that a config declares.
void keep_one_key(ModelState& state, const Weight& weight, Matches& matched, LoadPlan& plan) {
  Sources sources = matched.at(&weight);
  std::ranges::stable_sort(sources, {}, [&](const Source& source) {
    return std::tuple(!weight.slots.front().answers_to(source.match.name),
                      source.match.name != weight.name(), source.key != source.match.name);
  });
  matched[&weight] = {sources.front()};
  for (const Source& other : std::span(sources).subspan(1)) {
    // An earlier key may have untied this one's name.
    const Source chosen = matched.at(state.find(other.match.name)).front();
    if (same_values(*other.tensor, *chosen.tensor)) continue;
    const std::string differ =
        c10::str("'", chosen.key, "' and '", other.key, "' differ in the checkpoint");
    if (const Weight* apart = state.untie(other.match.name, chosen.match.name)) {
      matched[apart] = {other};
      plan.warnings.push_back(differ + ", so they are not tied as the config asks");
    } else {
      plan.used_keys.erase(other.key);
      plan.unexpected.push_back(other.key);
      plan.warnings.push_back(differ +
                              " but are one tensor in the model, so only the first is loaded");
    }
  }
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

Matches match_keys(const KeyMatcher& matcher, const Checkpoint& checkpoint, LoadPlan& plan,
                   std::set<std::string>& unused) {
  std::vector<std::string> keys;
  keys.reserve(checkpoint.tensors.size());
  for (const auto& entry : checkpoint.tensors) keys.push_back(entry.first);
  std::ranges::sort(keys, natural_less);

  Matches matched;
  std::vector<std::string> unused_keys, unused_names;
  for (const std::string& key : keys) {
    const Source source{key, &checkpoint.tensors.at(key), matcher.match(key)};
    const Weight* weight = source.match.weight;
    // A stale copy of a derived buffer, such as a mask for another length, is no error.
    if (weight != nullptr && (weight->is_persistent || weight->shape == source.shape())) {
      matched[weight].push_back(source);
      plan.used_keys.insert(key);
    } else {
      unused_keys.push_back(key);
      unused_names.push_back(source.match.name);
    }
  }
  // transformers' patterns are for renamed keys, but the report gives them as they are stored.
  const std::vector<std::string> reported = matcher.reported_unexpected(unused_names);
  const std::set<std::string> is_reported(reported.begin(), reported.end());
  for (size_t index = 0; index < unused_keys.size(); ++index) {
    if (is_reported.contains(unused_names[index])) plan.unexpected.push_back(unused_keys[index]);
  }
  unused.insert(unused_keys.begin(), unused_keys.end());
  return matched;
}

}  // namespace

LoadPlan plan_load(ModelState& state, const Checkpoint& checkpoint) {
  const KeyMatcher matcher(state);
  LoadPlan plan;
  plan.unexpected = checkpoint.other_keys;
  std::set<std::string> unused;
  Matches matched = match_keys(matcher, checkpoint, plan, unused);

  std::vector<std::string> problems;
  std::set<const Weight*> refused;
  // A copy, since untying adds weights.
  for (const Weight* weight : std::vector<Weight*>(state.weights())) {
    if (!matched.contains(weight)) continue;
    const Sources& sources = matched.at(weight);
    const auto converts = [](const Source& source) {
      return static_cast<bool>(source.match.converter);
    };
    try {
      for (const Source& source : sources) check_dtype(*weight, source, unused);
      if (sources.size() > 1 && std::ranges::none_of(sources, converts))
        keep_one_key(state, *weight, matched, plan);
    } catch (const CheckpointError& problem) {
      problems.push_back(std::string("\n  ") + problem.what());
      refused.insert(weight);
    }
  }

  for (Weight* weight : state.weights()) {
    if (refused.contains(weight)) continue;
    auto found = matched.find(weight);
    if (weight->twin != nullptr && !weight->twin->slots.empty()) {
      if (found == matched.end()) found = matched.find(weight->twin);
      if (weight->name() < weight->twin->name()) {
        plan.warnings.push_back(c10::str("'", weight->name(), "' and '", weight->twin->name(),
                                         "' are sharded differently, so they cannot be tied"));
      }
    }
    if (found == matched.end()) {
      if (weight->is_persistent) plan.missing.push_back(weight->name());
      if (weight->is_parameter || !weight->had_values) plan.to_initialize.push_back(weight);
      continue;
    }
    plan.found.insert(weight->name());
    try {
      std::vector<Piece> pieces = pieces_of(*weight, found->second);
      if (std::optional<Shard> shard = local_shard(weight->tensor, weight->name())) {
        plan.reads.push_back({weight, std::move(*shard), std::move(pieces)});
      }
    } catch (const CheckpointError& problem) {
      problems.push_back(std::string("\n  ") + problem.what());
    }
  }

  const std::string subject = "WeightLoader: the checkpoint in " + checkpoint.folder.string();
  if (matched.empty() && !plan.missing.empty()) {
    throw CheckpointError(c10::str(subject, " has no key that matches the model. The model needs ",
                                   names_text(plan.missing), "; the checkpoint has ",
                                   plan.unexpected.empty() ? "none" : names_text(plan.unexpected)));
  }
  if (!problems.empty()) {
    throw CheckpointError(subject + " does not fit the model:" + names_text(problems));
  }
  plan.absent = plan.missing;
  plan.missing = matcher.reported_missing(plan.absent);
  return plan;
}

void read_planned(const LoadPlan& plan, const ReadProgress& progress) {
  std::vector<ShardRead> from_files;
  std::vector<std::pair<ShardRead, at::Tensor>> from_pickles;
  int64_t pickled_bytes = 0;
  for (const auto& [weight, shard, pieces] : plan.reads) {
    const at::Tensor local = local_tensor(weight->tensor);
    if (local.numel() == 0) continue;
    for (const Piece& piece : pieces) {
      ShardRead read{piece.source->stored, shard, local};
      for (const auto& [dim, range] : piece.box) {
        const int64_t begin = shard.local_index(dim, range.begin);
        read.destination =
            read.destination.narrow(dim, begin, shard.local_index(dim, range.end) - begin);
        read.shard = read.shard.narrow(dim, range);
      }
      if (read.destination.numel() == 0) continue;
      if (const at::Tensor& mapped = piece.source->mapped; mapped.defined()) {
        pickled_bytes += read.destination.numel() * mapped.element_size();
        from_pickles.emplace_back(std::move(read), mapped);
      } else {
        from_files.push_back(std::move(read));
      }
    }
  }

  int64_t file_bytes = 0;
  for (const ShardRead& read : from_files) {
    file_bytes +=
        read.destination.numel() * static_cast<int64_t>(at::elementSize(read.source.dtype));
  }
  const int64_t total = file_bytes + pickled_bytes;
  {
    const py::gil_scoped_release released;
    read_shards(from_files, [&](int64_t done, int64_t /*total*/) {
      const py::gil_scoped_acquire acquired;
      progress(std::min(done, file_bytes), total);
    });
  }
  int64_t done = file_bytes;
  for (const auto& [read, mapped] : from_pickles) {
    progress(done, total);
    const py::gil_scoped_release released;
    copy_to_shard(mapped.reshape(read.shard.shape()), read.shard, read.destination);
    done += read.destination.numel() * mapped.element_size();
  }
  progress(total, total);
}

}  // namespace assay::python
