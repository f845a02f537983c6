#include "bench/worker/verify/observation.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace assay::bench {
namespace {

constexpr int kDeepest = 32;
constexpr std::int64_t kLargestWhole = 8192;
constexpr std::int64_t kSampleSize = 2048;

std::string type_name(const py::handle& value) {
  return text_of(py::type::handle_of(value).attr("__name__"));
}

std::string tensor_form(const std::string& type, at::ScalarType dtype, at::IntArrayRef shape) {
  return fmt::format("{} {} [{}]", type, c10::getDtypeNames(dtype).first, fmt::join(shape, ", "));
}

// Whether its repr says all about it, in the same way in every process.
bool is_plain(const py::handle& value) {
  return value.is_none() || PyBool_Check(value.ptr()) || PyLong_CheckExact(value.ptr()) ||
         PyUnicode_CheckExact(value.ptr()) || PyBytes_CheckExact(value.ptr());
}

class Observer {
 public:
  Observation leaves;

  void visit(const py::handle& value, const std::string& path, int depth) {
    if (depth > kDeepest) return add(path, "something nested too deeply");
    if (is_plain(value) || py::isinstance(value, dtype_) || py::isinstance(value, device_)) {
      return add(path, text_of(py::repr(value)));
    }
    if (PyFloat_Check(value.ptr())) {
      return add(path, type_name(value), at::scalar_tensor(value.cast<double>(), at::kDouble));
    }
    if (py::isinstance(value, tensor_)) return visit_tensor(value, path);
    if (py::isinstance(value, exact_)) return visit_exact(value, path);
    if (py::isinstance<py::dict>(value)) {
      add(path, fmt::format("{} of {}", type_name(value), py::len(value)));
      for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(value)) {
        const std::string name = is_plain(key) ? text_of(py::repr(key)) : type_name(key);
        visit(item, fmt::format("{}[{}]", path, name), depth + 1);
      }
    } else if (py::isinstance<py::list>(value) || py::isinstance<py::tuple>(value)) {
      if (std::all_of(value.begin(), value.end(), is_plain)) {
        return add(path, text_of(py::repr(value)));
      }
      add(path, fmt::format("{} of {}", type_name(value), py::len(value)));
      int index = 0;
      for (const py::handle item : value) {
        visit(item, fmt::format("{}[{}]", path, index++), depth + 1);
      }
    } else {
      add(path, "an object of type " + type_name(value));
    }
  }

 private:
  void add(const std::string& path, std::string form, at::Tensor values = {}) {
    leaves.push_back({path, std::move(form), std::move(values)});
  }

  void visit_tensor(const py::handle& value, const std::string& path) {
    const auto tensor = value.cast<at::Tensor>();
    const std::string form = tensor_form(type_name(value), tensor.scalar_type(), tensor.sizes());
    // These have no plain memory to read, and no such tensor may stand in for one that has.
    if (tensor.key_set().has(c10::DispatchKey::Python)) return add(path, form + ", a subclass");
    if (tensor.is_meta()) return add(path, form + ", on meta");
    if (tensor.layout() != at::kStrided) return add(path, form + ", sparse");
    add(path, form, tensor.detach());
  }

  void visit_exact(const py::handle& exact, const std::string& path) {
    const auto values = exact.attr("value").cast<at::Tensor>();
    const py::object dtype = exact.attr("dtype");
    Leaf leaf{path, "float", dtype.is_none() ? values.cpu() : values};
    if (!dtype.is_none()) {
      leaf.dtype = dtype.cast<at::ScalarType>();
      leaf.form = tensor_form("Tensor", leaf.dtype, values.sizes());
    }
    const auto field = [&](const char* name) {
      const py::object number = exact.attr(name);
      return (py::isinstance(number, tensor_)
                  ? number.cast<at::Tensor>()
                  : at::scalar_tensor(number.cast<double>(), at::kDouble))
          .to(leaf.values.device());
    };
    leaf.terms = field("terms").expand(values.sizes());
    leaf.growth = field("growth").to(at::kDouble);
    leaf.accumulator = exact.attr("accumulator").cast<at::ScalarType>();
    leaves.push_back(std::move(leaf));
  }

  const py::object tensor_ = import("torch").attr("Tensor");
  const py::object dtype_ = import("torch").attr("dtype");
  const py::object device_ = import("torch").attr("device");
  const py::object exact_ = import("assay_reference.exact").attr("Exact");
};

at::Tensor sample_of(const at::Tensor& tensor) {
  const std::int64_t size = tensor.numel();
  if (size <= kLargestWhole) return tensor.to(at::kCPU, false, true, at::MemoryFormat::Contiguous);
  const at::Tensor steps = at::arange(kSampleSize, tensor.options().dtype(at::kLong));
  return tensor.take(steps.mul(size - 1).div(kSampleSize - 1, "floor")).cpu();
}

}  // namespace

Observation observe(const py::handle& value, const std::string& root) {
  Observer observer;
  observer.visit(value, root, 0);
  return std::move(observer.leaves);
}

Observation observe_exception(const py::handle& type, const std::string& message) {
  return {{.path = "result", .form = "raises " + text_of(type.attr("__name__")), .note = message}};
}

Observation observe_fatal(const std::string& what) { return {{.path = "result", .form = what}}; }

bool is_exception(const Observation& observation) {
  return observation.front().form.starts_with("raises ");
}

Observation sample(Observation observation) {
  for (Leaf& leaf : observation) {
    if (!leaf.values.defined()) continue;
    leaf.sampled |= leaf.values.numel() > kLargestWhole;
    if (leaf.terms.defined()) {
      leaf.terms = sample_of(leaf.terms);
      leaf.growth = sample_of(leaf.growth.expand(leaf.values.sizes()));
    }
    leaf.values = sample_of(leaf.values);
  }
  return observation;
}

Observation as_on_cpu(Observation observation, const std::string& device_type) {
  if (device_type == "cpu") return observation;
  const py::object substitute = import("re").attr("sub");
  const std::string named = fmt::format(R"(\b{}\b(?::\d+|('), index=\d+)?)", device_type);
  for (Leaf& leaf : observation) {
    if (leaf.form.find(device_type) == std::string::npos) continue;
    leaf.form = text_of(substitute(named, "cpu\\1", leaf.form));
  }
  return observation;
}

Observation with_terms(Observation golden, const Observation& sampled) {
  if (sampled.size() != golden.size()) return golden;
  for (std::size_t i = 0; i < golden.size(); ++i) {
    if (golden[i].form != sampled[i].form) continue;
    golden[i].terms = sampled[i].terms;
    golden[i].growth = sampled[i].growth;
    golden[i].dtype = sampled[i].dtype;
    golden[i].accumulator = sampled[i].accumulator;
  }
  return golden;
}

std::string digest(const Observation& observation) {
  const py::object hash = import("hashlib").attr("sha256")();
  for (const Leaf& leaf : observation) {
    hash.attr("update")(py::bytes(leaf.path + '\n' + leaf.form + '\n'));
    if (!leaf.values.defined() || leaf.values.numel() == 0) continue;
    const at::Tensor dense = leaf.values.cpu().contiguous();
    hash.attr("update")(py::memoryview::from_memory(dense.const_data_ptr(), dense.nbytes()));
  }
  return text_of(hash.attr("hexdigest")()).substr(0, 16);
}

}  // namespace assay::bench
