#include "bench/measure/device.h"

#include <fmt/format.h>

#include <chrono>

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

}  // namespace

Device::Device(const Job& job, int rank) : backend_(job.backend) {
  const py::module_ torch = import("torch");
  const int gpus = job.device == "cpu" ? 0 : torch.attr("cuda").attr("device_count")().cast<int>();
  if (gpus == 0) {
    const std::string cause = job.device == "cpu" ? "--device is cpu"
                              : torch.attr("version").attr("cuda").is_none()
                                  ? "this Torch was built without CUDA"
                                  : "Torch finds none (see nvidia-smi and CUDA_VISIBLE_DEVICES)";
    if (job.device == "cuda") throw InputError("--device cuda needs a GPU, but " + cause);
    if (backend_ == "nccl") throw InputError("--backend nccl needs a GPU, but " + cause);
    backend_ = "gloo";
    device_ = torch.attr("device")("cpu");
    // Otherwise an Accelerator would take a GPU, or ignore the other CPU ranks.
    import("os").attr("environ")["ACCELERATE_USE_CPU"] = "true";
    return;
  }

  const int ranks_here = job.external ? variable_or("LOCAL_WORLD_SIZE", 1) : job.ranks;
  shared_ = ranks_here > gpus;
  if (shared_ && !job.share_gpu) {
    throw InputError(
        fmt::format("{} ranks need a GPU each, but this machine has {}; pass "
                    "--share-gpu, or --device cpu",
                    ranks_here, gpus));
  }
  if (backend_.empty()) backend_ = "nccl";
  if (shared_ && backend_ == "nccl") let_nccl_share_a_gpu(rank);
  if (shared_ && !job.external) import("os").attr("environ")["NCCL_SOCKET_IFNAME"] = "lo";
  cuda_ = torch.attr("cuda");
  device_ = torch.attr("device")("cuda", variable_or("LOCAL_RANK", 0) % gpus);
  cuda_.attr("set_device")(device_);
  cuda_.attr("set_stream")(cuda_.attr("Stream")());
}

std::optional<std::string> Device::gpu_name() const {
  if (!is_cuda()) return std::nullopt;
  return text_of(cuda_.attr("get_device_name")());
}

std::optional<std::string> Device::gpu_state() const {
  if (!is_cuda() || import("shutil").attr("which")("nvidia-smi").is_none()) return std::nullopt;
  const std::vector<std::string> command{
      "nvidia-smi", "--format=csv",
      "--id=GPU-" + text_of(cuda_.attr("get_device_properties")(device_).attr("uuid")),
      "--query-gpu=clocks.sm,clocks.mem,temperature.gpu,clocks_throttle_reasons.active"};
  const py::object query =
      import("subprocess").attr("run")(command, "capture_output"_a = true, "text"_a = true);
  return text_of(query.attr("stdout").attr("strip")());
}

void Device::synchronize() const {
  if (is_cuda()) cuda_.attr("synchronize")();
}

void Device::poison_allocations(bool on) const {
  // In this mode Torch fills every uninitialised tensor with NaN.
  if (is_cuda()) import("torch").attr("use_deterministic_algorithms")(on, "warn_only"_a = true);
}

double Device::seconds(const std::function<void()>& work) const {
  if (!is_cuda()) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  const py::object start = cuda_.attr("Event")("enable_timing"_a = true);
  const py::object end = cuda_.attr("Event")("enable_timing"_a = true);
  start.attr("record")();
  work();
  end.attr("record")();
  synchronize();
  return start.attr("elapsed_time")(end).cast<double>() / 1000;
}

PeakBytes Device::peak_bytes(const std::function<void()>& work) const {
  const auto bytes = [&](const char* counter) {
    return cuda_.attr(counter)().cast<std::int64_t>();
  };
  // What the driver has handed out to others than Torch's allocator.
  const auto outside_torch = [&] {
    const auto memory = cuda_.attr("mem_get_info")().cast<std::pair<std::int64_t, std::int64_t>>();
    return memory.second - memory.first - bytes("memory_reserved");
  };
  synchronize();
  std::int64_t allocated = 0, outside = 0;
  if (is_cuda()) {
    cuda_.attr("reset_peak_memory_stats")();
    allocated = bytes("memory_allocated");
    outside = outside_torch();
  }
  const HeapWatch host;
  work();
  synchronize();
  PeakBytes peak{host.peak_bytes()};
  if (is_cuda()) {
    peak.device = bytes("max_memory_allocated") - allocated;
    if (!shared_) peak.device += std::max<std::int64_t>(0, outside_torch() - outside);
  }
  return peak;
}

}  // namespace assay::bench
