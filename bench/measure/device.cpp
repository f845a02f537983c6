#include "bench/measure/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <fmt/format.h>
#include <unistd.h>

#include <chrono>

#include "assay/operator/accelerator.h"
#include "bench/cli/exit.h"
#include "bench/measure/heap.h"

namespace assay::bench {
namespace {

using namespace pybind11::literals;

int variable_or(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value ? std::stoi(value) : fallback;
}

// NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own.
void let_nccl_share_a_gpu(int rank) {
  const py::object environment = import("os").attr("environ");
  environment["NCCL_HOSTID"] = fmt::format("assay-rank-{}", rank);
  environment.attr("update")("NCCL_NET"_a = "Socket", "NCCL_IB_DISABLE"_a = "1",
                             "NCCL_P2P_DISABLE"_a = "1", "NCCL_SHM_DISABLE"_a = "1",
                             "NCCL_NVLS_ENABLE"_a = "0");
}

// Torch's accelerator, if the job may use it.
at::DeviceType chosen_type(const Job& job) {
  if (job.device == "cpu") return at::kCPU;
  import("torch");  // It loads the accelerators that are not built in.
  const at::DeviceType type = at::accelerator::getAccelerator().value_or(at::kCPU);
  return type == at::kCUDA || (job.device != "cuda" && has_kernels(type)) ? type : at::kCPU;
}

std::string why_no_gpu(const Job& job) {
  if (job.device == "cpu") return "--device is cpu";
  if (import("torch.version").attr("cuda").is_none()) return "this Torch was built without CUDA";
  return "Torch finds none (see nvidia-smi and CUDA_VISIBLE_DEVICES)";
}

}  // namespace

Device::Device(const Job& job, int rank) : backend_(job.backend) {
  const at::DeviceType type = chosen_type(job);
  const int count =
      type == at::kCPU ? 0 : import("torch.accelerator").attr("device_count")().cast<int>();
  if (count > 0) device_ = type;
  if (!device_.is_cuda()) {
    if (job.device == "cuda") throw InputError("--device cuda needs a GPU, but " + why_no_gpu(job));
    if (backend_ == "nccl") throw InputError("--backend nccl needs a GPU, but " + why_no_gpu(job));
  }
  if (backend_.empty()) backend_ = device_.is_cuda() ? "nccl" : "gloo";
  if (is_cpu()) {
    // Otherwise an Accelerator would take a GPU, or ignore the other CPU ranks.
    import("os").attr("environ")["ACCELERATE_USE_CPU"] = "true";
  } else {
    use_accelerator(job, rank, count);
  }
}

void Device::use_accelerator(const Job& job, int rank, int count) {
  const int ranks_here = job.external ? variable_or("LOCAL_WORLD_SIZE", 1) : job.ranks;
  shared_ = ranks_here > count;
  if (shared_ && !job.share_gpu) {
    throw InputError(
        fmt::format("{} ranks need a GPU each, but this machine has {}; pass "
                    "--share-gpu, or --device cpu",
                    ranks_here, count));
  }
  const py::object environment = import("os").attr("environ");
  if (shared_ && backend_ == "nccl") let_nccl_share_a_gpu(rank);
  const int index = variable_or("LOCAL_RANK", 0) % count;
  // accelerate, transformers and FSDP all take this variable for the index of the rank's GPU.
  if (job.grouped) environment["LOCAL_RANK"] = std::to_string(index);

  device_.set_index(static_cast<at::DeviceIndex>(index));
  const py::module_ torch = import("torch"), accelerator = import("torch.accelerator");
  module_ = torch.attr("get_device_module")(device_);
  accelerator.attr("set_device_index")(index);
  accelerator.attr("set_stream")(torch.attr("Stream")(device_));
  constexpr c10::EventFlag kWithTiming = c10::EventFlag::BACKEND_DEFAULT;
  events_.emplace(c10::Event(device_.type(), kWithTiming), c10::Event(device_.type(), kWithTiming));
  // The tolerances are for float32. cuDNN uses TF32 unless told not to, and in some images so does
  // cuBLAS.
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setAllowTF32CuBLAS(false);
}

std::optional<std::string> Device::gpu_name() const {
  if (!device_.is_cuda()) return std::nullopt;
  return text_of(module_.attr("get_device_name")());
}

std::optional<std::string> Device::gpu_state() const {
  if (!device_.is_cuda() || import("shutil").attr("which")("nvidia-smi").is_none()) {
    return std::nullopt;
  }
  const std::vector<std::string> command{
      "nvidia-smi", "--format=csv",
      "--id=GPU-" + text_of(module_.attr("get_device_properties")(device_).attr("uuid")),
      "--query-gpu=clocks.sm,clocks.mem,temperature.gpu,clocks_throttle_reasons.active"};
  const py::object query =
      import("subprocess").attr("run")(command, "capture_output"_a = true, "text"_a = true);
  return text_of(query.attr("stdout").attr("strip")());
}

void Device::synchronize() const {
  if (is_cpu()) return;
  const py::gil_scoped_release release;  // A callback on a stream may need it.
  at::accelerator::synchronizeDevice(device_.index());
}

void Device::delay(double seconds) const {
  constexpr double kCyclesPerSecond = 2e9;
  if (!is_cpu()) module_.attr("_sleep")(static_cast<std::int64_t>(seconds * kCyclesPerSecond));
}

double Device::seconds(const std::function<void()>& work) const {
  if (!events_) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  auto& [start, end] = *events_;
  const c10::Stream stream = at::accelerator::getCurrentStream(device_.index());
  start.record(stream);
  work();
  end.record(stream);
  synchronize();
  return start.elapsedTime(end) / 1000;
}

void Device::poison_allocations(bool on) const {
  // In this mode Torch fills every uninitialised tensor with NaN.
  if (!is_cpu()) at::globalContext().setDeterministicAlgorithms(on, /*warn_only=*/on);
}

std::int64_t Device::total_bytes() const {
  if (is_cpu()) return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  return c10::getDeviceAllocator(device_.type())->getMemoryInfo(device_.index()).second;
}

void Device::release_cached_memory() const {
  if (!is_cpu()) c10::getDeviceAllocator(device_.type())->emptyCache();
}

PeakBytes Device::peak_bytes(const std::function<void()>& work) const {
  const auto on_host = [&] {
    const HeapWatch host;
    work();
    synchronize();
    return host.peak_bytes();
  };
  if (is_cpu()) return {on_host()};

  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device_.type());
  constexpr auto kAll = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  const auto stats = [&] { return allocator.getDeviceStats(device_.index()); };
  // What the driver has handed out to others than Torch's allocator.
  const auto outside_torch = [&] {
    const auto [free, total] = allocator.getMemoryInfo(device_.index());
    return static_cast<std::int64_t>(total - free) - stats().reserved_bytes[kAll].current;
  };
  synchronize();
  allocator.resetPeakStats(device_.index());
  const std::int64_t allocated = stats().allocated_bytes[kAll].current, outside = outside_torch();
  PeakBytes peak{on_host()};
  peak.device = stats().allocated_bytes[kAll].peak - allocated;
  if (!shared_) peak.device += std::max<std::int64_t>(0, outside_torch() - outside);
  return peak;
}

}  // namespace assay::bench
