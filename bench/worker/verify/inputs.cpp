#include "bench/worker/verify/inputs.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "bench/worker/heap.h"
#include "bench/worker/threads.h"
#include "bench/worker/verify/generator.h"

namespace assay::bench {
namespace {

using namespace pybind11::literals;

void fill(const at::Tensor& out, std::uint64_t seed, bool normal, double scale, double shift) {
  const Stream stream{seed, normal, scale, shift};
  in_parallel(out.numel(), 1 << 15, [&](std::int64_t begin, std::int64_t end) {
    if (out.scalar_type() == at::kDouble) {
      generate(stream, begin, end, out.mutable_data_ptr<double>());
    } else {
      generate(stream, begin, end, out.mutable_data_ptr<float>());
    }
  });
}

// The whole storage as bytes, with a version counter of its own. Writes outside a view show in it.
at::Tensor storage_of(const at::Tensor& tensor) {
  return at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage());
}

bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() != b.numel()) return false;
  if (!a.is_cpu() || a.numel() == 0) return a.equal(b);
  return std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
}

Outcome raised(const py::handle& type, const std::string& message) {
  const Observation exception = observe_exception(type, message);
  return {.observation = exception, .at_return = exception};
}

}  // namespace

Inputs::Inputs(const Worker& worker, const Task& task, int variant) {
  const py::object context =
      import("assay_catalog.context")
          .attr("Context")("key"_a = task.spec.source.attr("key"), "variant"_a = variant,
                           "device"_a = worker.device.torch(), "rank"_a = worker.ranks.rank(),
                           "world"_a = worker.ranks.world(), "scratch"_a = worker.job.scratch,
                           "fill"_a = py::cpp_function(fill));
  call_ = task.spec.inputs(context);
}

py::object Inputs::apply(const py::object& function) const {
  return function(*call_.attr("args"), **call_.attr("kwargs"));
}

py::object Inputs::drive(const py::object& drive, const Contender& contender) const {
  return drive(contender.function, *call_.attr("args"), **call_.attr("kwargs"));
}

Observation Inputs::arguments() const {
  Observation all = observe(call_.attr("args"), "args");
  for (Leaf& leaf : observe(call_.attr("kwargs"), "kwargs")) all.push_back(std::move(leaf));
  return all;
}

Observation Inputs::leaves() const {
  Observation all = arguments();
  for (Leaf& leaf : observe(call_.attr("held"), "held")) all.push_back(std::move(leaf));
  return all;
}

Observation Inputs::memory() const {
  Observation all = leaves();
  for (Leaf& leaf : all) {
    if (!leaf.values.defined()) continue;
    if (leaf.form.starts_with("float")) {  // A Python float, which cannot be refilled.
      leaf.form = Json(leaf.values.item<double>()).dump();
      leaf.values.reset();
    } else {
      leaf.form += c10::str(" strided ", leaf.values.strides());
      leaf.values = storage_of(leaf.values);
    }
  }
  return all;
}

std::string Inputs::digest() const { return bench::digest(arguments()); }

bool Inputs::were_recorded_as(const std::string& recorded, const Device& device) const {
  return recorded == bench::digest(as_on_cpu(arguments(), device.type())) || recorded == digest();
}

Observation Inputs::snapshot() const {
  Observation all = memory();
  for (Leaf& leaf : all) {
    if (leaf.values.defined()) leaf.values = leaf.values.clone();
  }
  return all;
}

std::optional<std::string> Inputs::change_since(const Observation& snapshot) const {
  const Observation now = memory();
  for (std::size_t i = 0; i < snapshot.size(); ++i) {
    const Leaf& before = snapshot[i];
    if (i >= now.size() || now[i].form != before.form ||
        (before.values.defined() && !same_bytes(now[i].values, before.values))) {
      return before.path;
    }
  }
  return std::nullopt;
}

bool Inputs::is_laid_out_like(const Inputs& other) const {
  return std::ranges::equal(memory(), other.memory(), [](const Leaf& mine, const Leaf& theirs) {
    return mine.form == theirs.form &&
           (!mine.values.defined() || mine.values.numel() == theirs.values.numel());
  });
}

bool Inputs::can_refill_from(const Inputs& other) const {
  return is_laid_out_like(other) && change_since(other.memory()).has_value();
}

void Inputs::refill_from(const Inputs& other) const {
  const Observation mine = memory(), theirs = other.memory();
  for (std::size_t i = 0; i < std::min(mine.size(), theirs.size()); ++i) {
    const at::Tensor &to = mine[i].values, &from = theirs[i].values;
    // A contender that resized its input has already failed.
    if (to.defined() && from.defined() && to.numel() == from.numel()) to.copy_(from);
  }
}

void Inputs::write_late(const Device& device, double seconds) const {
  std::vector<std::pair<at::Tensor, at::Tensor>> kept;
  for (const Leaf& leaf : memory()) {
    if (!leaf.values.defined() || leaf.values.is_cpu()) continue;
    kept.emplace_back(leaf.values, leaf.values.clone());
  }
  if (kept.empty()) return;
  // Zeros, because they are also valid as indices.
  for (const auto& [bytes, values] : kept) bytes.zero_();
  device.synchronize();
  device.delay(seconds);
  for (const auto& [bytes, values] : kept) bytes.copy_(values);
}

Outcome run_poisoned(const Worker& worker, const Task& task, const Contender& contender,
                     const Inputs& inputs) {
  Outcome outcome;
  // It is a mode of Torch's, for which torch.compile would make other code than is then timed.
  worker.device.poison_allocations(contender.row.contender != "compiled" &&
                                   !contender.row.is_peer());
  try {
    {
      const HeapPoison poison;
      outcome.value = inputs.drive(task.spec.drive, contender);
    }
    outcome.observation = observe(outcome.value);
    outcome.at_return = sample(outcome.observation);
  } catch (const py::error_already_set& error) {
    // The original's message goes into its golden, so it gets no path.
    const bool has_place = contender.row.is_judged() && error.trace();
    const std::string place =
        has_place ? text_of(import("assay_worker.user_code").attr("last_line")(error.trace())) : "";
    outcome = raised(error.type(), place + text_of(error.value()));
  } catch (const c10::Error& error) {
    // A kernel's fault shows when its result is first read.
    outcome = raised(PyExc_RuntimeError, error.what_without_backtrace());
  }
  worker.device.poison_allocations(false);
  // After an illegal access nobody else can run here. Ending now blames this contender alone.
  worker.device.synchronize();
  // A rank that raised must not start the next call while its peers are still in this one.
  worker.ranks.barrier();
  return outcome;
}

Judged with_leeway(const Task& task, const Contender& contender, const Inputs& inputs,
                   const py::object& result) {
  const py::object& leeway = task.spec.leeway;
  if (!leeway || !contender.is_guest()) return {observe(result)};
  try {
    const py::object found = inputs.apply(import("functools").attr("partial")(leeway, result));
    if (!py::isinstance(found, import("assay_catalog.record").attr("Instead")))
      return {observe(found)};
    return {observe(found.attr("result")), observe(found.attr("exact"))};
  } catch (const py::error_already_set&) {
    return {observe(result)};  // It has the wrong form, which the comparison will say.
  }
}

}  // namespace assay::bench
