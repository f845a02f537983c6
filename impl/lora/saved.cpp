#include "assay/lora/saved.h"

#include <tuple>

#include "assay/lora/shards.h"
#include "assay/python/lookup.h"

namespace assay::python {
namespace {

using at::Tensor;
using StoredStep = std::tuple<size_t, Tensor, Tensor, Tensor, uint64_t, uint64_t>;

py::handle key() { return "assay-unmerged"_name; }

}  // namespace

bool Saved::is_in(const py::handle& module) { return module.attr("_caches"_name).contains(key()); }

bool Saved::was_sharded(const py::handle& module) {
  return truthy(module.attr("_caches"_name)[key()].attr("get"_name)("sharded"_name));
}

void Saved::forget(const py::handle& module) {
  module.attr("_caches"_name).attr("pop"_name)(key(), py::none());
}

std::optional<Saved> Saved::from(const py::handle& module, const py::object& base) {
  const py::object stored = module.attr("_caches"_name).attr("get"_name)(key());
  if (stored.is_none() ||
      !py::object(stored["adapters"_name]).equal(module.attr("merged_adapters"_name)))
    return std::nullopt;
  Saved saved(base);
  saved.copies = stored["copies"_name].cast<decltype(copies)>();
  saved.checksums_ = stored["checksums"_name].cast<decltype(checksums_)>();
  for (const auto& [adapters, mask, values, distances, merged, operands] :
       stored["steps"_name].cast<std::vector<StoredStep>>()) {
    saved.steps.push_back({adapters, {mask, values, distances, merged, operands}});
  }
  for (const auto& [parameter, merged] : saved.checksums_) {
    // What is offloaded is on meta until its layer's turn comes, and is checked then.
    const Tensor now = saved.memory_of(parameter);
    if (now.is_meta()) continue;
    const uint64_t found = checksum(now);
    if (found != merged && found != checksum(saved.copies.at(parameter))) return std::nullopt;
  }
  return saved;
}

void Saved::copy(const std::string& parameter) {
  if (!copies.contains(parameter)) copies.emplace(parameter, memory_of(parameter).clone());
}

void Saved::seal() {
  for (const auto& [parameter, old] : copies) expect(parameter, memory_of(parameter));
  std::erase_if(copies, [&](const auto& copy) {
    return checksum(copy.second) == checksums_.at(copy.first) && checksums_.erase(copy.first);
  });
}

void Saved::expect(const std::string& parameter, const Tensor& merged) {
  checksums_[parameter] = checksum(merged);
}

void Saved::store(const py::handle& module) const {
  // Accelerate offloads a layer because the device has no room for it.
  const bool is_offloaded = base_.attr("__dict__"_name).contains("_hf_hook"_name) &&
                            truthy(py::getattr(base_.attr("_hf_hook"_name), "offload", py::none()));
  const auto kept = [&](const Tensor& tensor) { return is_offloaded ? tensor.cpu() : tensor; };
  std::vector<StoredStep> stored_steps;
  stored_steps.reserve(steps.size());
  for (const auto& [adapters, remainder] : steps) {
    stored_steps.emplace_back(adapters, kept(remainder.mask), kept(remainder.values),
                              kept(remainder.distances), remainder.merged, remainder.operands);
  }
  std::map<std::string, Tensor> stored_copies;
  for (const auto& [parameter, old] : copies) stored_copies.emplace(parameter, kept(old));
  module.attr("_caches"_name)[key()] = py::dict(
      "adapters"_a = module.attr("merged_adapters"_name).attr("copy"_name)(),
      "steps"_a = stored_steps, "copies"_a = stored_copies, "checksums"_a = checksums_,
      "sharded"_a = is_dtensor(base_.attr("_parameters"_name).attr("get"_name)("weight"_name)));
}

std::vector<std::pair<Tensor, Tensor>> Saved::targets() const {
  std::vector<std::pair<Tensor, Tensor>> found;
  found.reserve(copies.size());
  for (const auto& [parameter, old] : copies) found.emplace_back(memory_of(parameter), old);
  return found;
}

void Saved::restore() const {
  for (const auto& [memory, old] : targets()) memory.copy_(old);
}

// By attribute, since a merged MultiheadAttention holds plain tensors in place of its parameters.
Tensor Saved::memory_of(const std::string& parameter) const {
  const py::object held = import("operator").attr("attrgetter"_name)(parameter)(base_);
  return py::getattr(held, "_local_tensor"_name, held).cast<Tensor>().variable_data();
}

}  // namespace assay::python
