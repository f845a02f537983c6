#include "assay/lora/fusable.h"

#include <ATen/TensorUtils.h>
#include <c10/util/accumulate.h>

#include <array>

#include "assay/operator/storage.h"

namespace assay::python {

using at::Tensor;

namespace {

// Whether `flatten(1)` gives a view.
bool is_matrix(const Tensor& weight) {
  const std::array shape{weight.size(0), c10::multiply_integers(weight.sizes().slice(1))};
  return at::detail::computeStride(weight.sizes(), weight.strides(), c10::IntArrayRef(shape))
      .has_value();
}

}  // namespace

std::optional<Fusable> Fusable::of(const PeftLayer& layer, const Names& pending) {
  Fusable fusable(layer.module);
  if (layer.enclosed || !fusable.read_base()) return std::nullopt;
  const py::object caches = layer.module.attr("_caches"_name);
  for (const std::string& name : merged_names(layer.module)) {
    Part& part = fusable.merged_.emplace_back(Part{name});
    if (!fusable.read_adapter(part)) return std::nullopt;
    if (!part.magnitude.defined()) continue;
    if (!caches.contains(norm_key(name))) return std::nullopt;
    set_norm(part, fusable.nearby(caches[norm_key(name)].cast<Tensor>()));
  }
  for (const std::string& name : pending) {
    if (!fusable.read_adapter(fusable.pending_.emplace_back(Part{name}))) return std::nullopt;
  }
  return fusable;
}

void Fusable::find_norms() {
  for (Part& part : pending_) {
    if (!part.magnitude.defined()) continue;
    LoraUpdate alone = unmerging();
    alone.merge(part.adapter);
    set_norm(part, alone.norms().view(part.magnitude.sizes()));
  }
}

bool Fusable::stays_finite() const {
  const Tensor bias = moved_bias(pending_, 1);
  return own_weight_.holds_on_all(merging().stays_finite() &&
                                  (!bias.defined() || bias.isfinite().all().item<bool>()));
}

void Fusable::merge(std::optional<Saved>& saved) const {
  const Tensor bias = moved_bias(pending_, 1);
  if (saved && bias.defined()) {
    saved->copy("bias");
    saved->expect("bias", bias);
  }
  {
    const py::gil_scoped_release release;
    if (saved) {
      saved->steps.push_back({pending_.size(), merging().apply_reversibly()});
    } else {
      merging().apply();
    }
    if (bias.defined()) bias_.copy_(bias);
  }
  for (const Part& part : pending_) {
    if (part.norm.defined()) module_.attr("_caches"_name)[norm_key(part.name)] = part.norm;
    module_.attr("merged_adapters"_name).attr("append"_name)(part.name);
  }
}

void Fusable::unmerge(const std::optional<Saved>& saved) const {
  std::vector<std::pair<Tensor, Tensor>> copies;
  if (saved) {
    copies = saved->targets();
  } else if (const Tensor bias = moved_bias(merged_, -1); bias.defined()) {
    copies.emplace_back(bias_, bias);
  }
  const py::gil_scoped_release release;
  saved ? revert(saved->steps, weight_) : unmerging().apply();
  for (const auto& [memory, values] : copies) memory.copy_(values);
}

bool Fusable::has_adapters_of(const std::vector<Saved::Step>& steps) const {
  const std::vector<LoraUpdate> updates = merges_of(steps, weight_);
  for (size_t i = 0; i < steps.size(); ++i) {
    if (updates[i].operands() != steps[i].remainder.operands) return false;
  }
  return true;
}

bool Fusable::has_weight_after(const std::vector<Saved::Step>& steps) const {
  const py::gil_scoped_release release;
  return checksum(weight_) == steps.back().remainder.merged;
}

bool Fusable::has_weight_before(const std::vector<Saved::Step>& steps) const {
  const Tensor copy = weight_.new_empty_strided(weight_.sizes(), weight_.strides()).copy_(weight_);
  for (const LoraUpdate& update : merges_of(steps, copy)) update.apply();
  return checksum(copy) == steps.back().remainder.merged;
}

void Fusable::replace_steps_with_a_copy(Saved& saved) const {
  const Tensor& weight = own_weight_.values;
  const Tensor copy = weight.new_empty_strided(weight.sizes(), weight.strides()).copy_(weight);
  revert(std::exchange(saved.steps, {}), copy.as_strided(weight_.sizes(), weight_.strides()));
  saved.copies["weight"] = copy;
}

void Fusable::set_norm(Part& part, const Tensor& norm) {
  part.norm = norm;
  part.adapter.factor = (part.magnitude / norm).reshape(-1);
}

bool Fusable::inherits(const py::module_& classes, const py::handle& name) const {
  const py::object type = classes.attr(name);
  const auto same = [&](const py::handle& method) {
    return py::type::handle_of(module_).attr(method).is(type.attr(method));
  };
  return py::isinstance(module_, type) && same("merge"_name) && same("unmerge"_name) &&
         same("get_delta_weight"_name);
}

bool Fusable::read_base() {
  const py::object base = base_of(module_);
  own_weight_ = {base, "weight"_name};
  const Tensor& weight = own_weight_.values;
  if (!weight.defined() || weight.dim() < 2) return false;
  own_bias_ = {base, "bias"_name};
  bias_ = own_bias_.values;
  const py::module_ classes = peft();
  if (inherits(classes, "Linear"_name)) {
    if (weight.dim() != 2) return false;
    output_dim_ = truthy(module_.attr("fan_in_fan_out"_name)) ? 1 : 0;
    weight_ = output_dim_ == 1 ? weight.t() : weight;
  } else if (inherits(classes, "Embedding"_name)) {
    embedding_ = true;
    output_dim_ = 1;
    weight_ = weight.t();
  } else if (inherits(classes, "_ConvNd"_name) && base.attr("groups"_name).cast<int64_t>() == 1) {
    for (int64_t dim = 1; dim < weight.dim(); ++dim) {
      if (own_weight_.is_cut(dim)) return false;
    }
    channels_last_ = !is_matrix(weight);
    if (channels_last_ && !is_matrix(weight.movedim(1, -1))) return false;
    weight_ = as_matrix(weight);
  }
  return weight_.defined();
}

Tensor Fusable::as_matrix(const Tensor& tensor) const {
  return (channels_last_ ? tensor.movedim(1, -1) : tensor).flatten(1);
}

Tensor Fusable::nearby(const Tensor& tensor) {
  check_storage("patch_lora_merge", "an adapter", tensor);
  if (!tensor.defined() || tensor.device() == weight_.device()) return tensor;
  offloaded_ = true;
  return tensor.to(weight_.device());
}

Tensor Fusable::read(const py::handle& container, const std::string& adapter,
                     const py::handle& parameter) {
  const py::object owner =
      child(module_, container).attr("_modules"_name).attr("get"_name)(adapter);
  return owner.is_none() ? Tensor() : nearby(whole_parameter(owner, parameter));
}

bool Fusable::read_adapter(Part& part) {
  const std::string& name = part.name;
  const int64_t input_dim = 1 - output_dim_, outputs = own_weight_.size(output_dim_);
  const int64_t inputs =
      own_weight_.is_cut(input_dim) ? own_weight_.size(input_dim) : weight_.size(1);
  if (const py::object variant = module_.attr("lora_variant"_name).attr("get"_name)(name);
      !variant.is_none()) {
    const py::handle type = py::type::handle_of(variant);
    if (type.attr("__module__"_name).cast<std::string>() != "peft.tuners.lora.variants" ||
        !type.attr("__name__"_name).cast<std::string>().starts_with("Dora")) {
      return false;
    }
    part.magnitude = read("lora_magnitude_vector"_name, name);
    // Norms that ranks summed together would not have the bits of an unsharded merge.
    if (!part.magnitude.defined() || part.magnitude.numel() != outputs ||
        own_weight_.is_cut(input_dim))
      return false;
    if (own_weight_.is_cut(output_dim_))
      part.magnitude = own_weight_.cut(part.magnitude.flatten(), 0, output_dim_);
  }
  const auto matrix = [&](const py::handle& modules, const py::handle& parameters) {
    const Tensor tensor = embedding_
                              ? nearby(whole_parameter(child(module_, parameters), py::str(name)))
                              : read(modules, name);
    return tensor.defined() && tensor.dim() >= 2 ? as_matrix(tensor) : Tensor();
  };
  const Tensor a = matrix("lora_A"_name, "lora_embedding_A"_name),
               b = matrix("lora_B"_name, "lora_embedding_B"_name);
  if (!a.defined() || !b.defined() || b.size(0) != outputs || b.size(1) != a.size(0) ||
      a.size(1) != inputs) {
    return false;
  }
  part.adapter = {own_weight_.cut(b, 0, output_dim_), own_weight_.cut(a, 1, input_dim),
                  module_.attr("scaling"_name)[py::str(name)].cast<double>()};
  if (embedding_ || !flag(module_, "lora_bias"_name, name)) return true;
  part.bias = read("lora_B"_name, name, "bias"_name);
  if (!part.bias.defined() || !bias_.defined()) return false;
  part.bias = own_bias_.cut(part.bias, 0, 0);
  return true;
}

LoraUpdate Fusable::merging() const {
  LoraUpdate update(weight_);
  for (const Part& part : pending_) update.merge(part.adapter);
  return update;
}

LoraUpdate Fusable::unmerging() const {
  LoraUpdate update(weight_);
  for (auto part = merged_.rbegin(); part != merged_.rend(); ++part) update.unmerge(part->adapter);
  return update;
}

Tensor Fusable::moved_bias(const std::vector<Part>& parts, double sign) const {
  Tensor sum;
  for (const Part& part : parts) {
    if (!part.bias.defined()) continue;
    if (!sum.defined()) sum = bias_.to(at::promote_types(bias_.scalar_type(), at::kFloat));
    sum = sum.add(part.bias, sign * part.adapter.scale);
  }
  return sum.defined() ? sum.to(bias_.scalar_type()) : sum;
}

std::vector<LoraUpdate> Fusable::merges_of(const std::vector<Saved::Step>& steps,
                                           const Tensor& weight) const {
  std::vector<LoraUpdate> updates;
  size_t next = 0;
  for (const Saved::Step& step : steps) {
    LoraUpdate& update = updates.emplace_back(weight);
    for (size_t i = 0; i < step.adapters; ++i) update.merge(merged_.at(next++).adapter);
  }
  return updates;
}

void Fusable::revert(const std::vector<Saved::Step>& steps, const Tensor& weight) const {
  const std::vector<LoraUpdate> updates = merges_of(steps, weight);
  for (size_t i = steps.size(); i-- > 0;) updates[i].revert(steps[i].remainder);
}

}  // namespace assay::python
