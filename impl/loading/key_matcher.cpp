#include "assay/loading/key_matcher.h"

#include <algorithm>

#include "assay/python/lookup.h"

namespace assay::python {
namespace {

// fully_shard gives a module a new class, which transformers takes for custom code and so has no
// conversions for. This shows it the old classes for a moment.
class UnshardedClasses {
 public:
  explicit UnshardedClasses(const ModelState& state) {
    for (const ModuleNode& node : state.nodes()) {
      if (!class_has(node.module, "base_model_prefix")) continue;
      const py::type sharded = py::type::of(node.module), plain = unsharded_class(node.module);
      if (plain.is(sharded)) continue;
      node.module.attr("__class__") = plain;
      changed_.emplace_back(node.module, sharded);
    }
  }
  UnshardedClasses(const UnshardedClasses&) = delete;
  UnshardedClasses& operator=(const UnshardedClasses&) = delete;
  ~UnshardedClasses() {
    for (const auto& [module, sharded] : changed_) {
      if (PyObject_SetAttrString(module.ptr(), "__class__", sharded.ptr()) != 0) {
        PyErr_WriteUnraisable(module.ptr());
      }
    }
  }

 private:
  std::vector<std::pair<py::object, py::object>> changed_;
};

std::string without_wrappers(std::string_view name) {
  std::string plain;
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    if (!is_wrapper_name(name.substr(0, dot))) plain += name.substr(0, dot + 1);
    name.remove_prefix(dot + 1);
  }
  if (!is_wrapper_name(name)) return plain += name;
  if (!plain.empty()) plain.pop_back();
  return plain;
}

}  // namespace

KeyMatcher::KeyMatcher(const ModelState& state) : state_(state) {
  const py::object prefix = py::getattr(state.root(), "base_model_prefix", py::none());
  if (truthy(prefix)) base_prefix_ = std::string(py::str(prefix)) + ".";
  if (!class_has(state.root(), "get_expanded_tied_weights_keys")) return;

  const py::module_ loading = import("transformers.core_model_loading");
  const py::module_ tables = import("transformers.conversion_mapping");
  rename_ = loading.attr("rename_source_key");
  const UnshardedClasses unsharded(state);
  for (const py::handle transform : tables.attr("get_model_conversion_mapping")(state.root())) {
    if (const py::object scope = transform.attr("scope_prefix"); !scope.is_none()) {
      transform.attr("scope_prefix") = without_wrappers(scope.cast<std::string>());
    }
    const bool converts = py::isinstance(transform, loading.attr("WeightConverter"));
    (converts ? converters_ : renamings_).append(transform);
  }
}

std::vector<std::string> KeyMatcher::spellings(const std::string& name) const {
  std::vector<std::string> candidates{name};
  if (!base_prefix_.empty()) {
    if (name.starts_with(base_prefix_)) candidates.push_back(name.substr(base_prefix_.size()));
    candidates.push_back(base_prefix_ + name);
  }
  // Saved from inside DistributedDataParallel.
  constexpr std::string_view kModule = "module.";
  if (name.starts_with(kModule)) candidates.push_back(name.substr(kModule.size()));
  return candidates;
}

KeyMatch KeyMatcher::with_any_prefix(const std::string& name) const {
  for (const std::string& candidate : spellings(name)) {
    if (Weight* weight = state_.find(candidate)) return {candidate, weight, {}, 0};
  }
  return {name, nullptr, {}, 0};
}

KeyMatch KeyMatcher::match(const std::string& key) const {
  const std::string plain = without_wrappers(key);
  if (!rename_) return with_any_prefix(plain);

  const auto [renamed, pattern] =
      rename_(plain, renamings_, converters_).cast<std::pair<std::string, py::object>>();
  KeyMatch found = with_any_prefix(renamed);
  if (found.weight == nullptr) {
    // A renaming can also catch a key that is already in the model's own spelling.
    const KeyMatch unrenamed = with_any_prefix(plain);
    return unrenamed.weight != nullptr ? unrenamed : found;
  }
  if (pattern.is_none()) return found;
  for (const py::handle converter : converters_) {
    const py::object patterns = converter.attr("source_patterns");
    if (!patterns.contains(pattern)) continue;
    found.converter = py::reinterpret_borrow<py::object>(converter);
    found.pattern = patterns.attr("index")(pattern).cast<size_t>();
  }
  return found;
}

std::vector<std::string> KeyMatcher::reported(const char* kind,
                                              const std::vector<std::string>& names) const {
  constexpr const char* kFilter = "_adjust_missing_and_unexpected_keys";
  if (names.empty() || !class_has(state_.root(), kFilter)) return names;
  const py::object info = import("types").attr("SimpleNamespace")("missing_keys"_a = py::set(),
                                                                  "unexpected_keys"_a = py::set());
  info.attr(kind).attr("update")(names);
  state_.root().attr(kFilter)(info);
  const py::set kept = info.attr(kind);
  std::vector<std::string> result = names;
  std::erase_if(result, [&](const std::string& name) { return !kept.contains(py::str(name)); });
  return result;
}

std::vector<std::string> KeyMatcher::reported_missing(const std::vector<std::string>& names) const {
  return reported("missing_keys", names);
}

std::vector<std::string> KeyMatcher::reported_unexpected(
    const std::vector<std::string>& names) const {
  return reported("unexpected_keys", names);
}

bool natural_less(std::string_view a, std::string_view b) {
  const auto digits = [](std::string_view text) {
    size_t count = 0;
    while (count < text.size() && text[count] >= '0' && text[count] <= '9') ++count;
    return count;
  };
  while (!a.empty() && !b.empty()) {
    const size_t in_a = digits(a), in_b = digits(b);
    if (in_a > 0 && in_b > 0 && in_a != in_b) return in_a < in_b;
    const size_t step = std::max<size_t>(std::min(in_a, in_b), 1);
    if (const int order = a.substr(0, step).compare(b.substr(0, step)); order != 0) {
      return order < 0;
    }
    a.remove_prefix(step);
    b.remove_prefix(step);
  }
  return a.size() < b.size();
}

}  // namespace assay::python
