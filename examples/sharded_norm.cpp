// Global statistics and a sharded gradient norm, with no Python in the process. Start one a rank:
//
//   sharded_norm RANK WORLD_SIZE FILE
//
// The ranks meet through FILE, which must not exist yet. They use NCCL if there is a GPU for each,
// and otherwise Gloo.

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <c10/core/DeviceGuard.h>

#include <iostream>
#include <string>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>  // Empty without USE_C10D_NCCL.

#include "assay/grads/grads.h"
#include "assay/stats/stats.h"

namespace {

struct World {
  assay::Group group;
  at::Device device;
};

World join(int rank, int size, const std::string& file) {
  const auto store = c10::make_intrusive<c10d::FileStore>(file, size);
  const auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, size);
#ifdef USE_C10D_NCCL
  if (c10::cuda::device_count() >= size) {
    group->setDefaultBackend(c10d::ProcessGroup::NCCL);
    group->setBackend(at::kCUDA, c10d::ProcessGroup::NCCL,
                      c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size));
    return {group, at::Device(at::kCUDA, static_cast<at::DeviceIndex>(rank))};
  }
#endif
  const auto options = c10d::ProcessGroupGloo::Options::create_default();
  group->setDefaultBackend(c10d::ProcessGroup::GLOO);
  group->setBackend(at::kCPU, c10d::ProcessGroup::GLOO,
                    c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options));
  return {group, at::kCPU};
}

void run(int rank, int size, const std::string& file) {
  TORCH_CHECK(rank >= 0 && rank < size, "needs a rank below ", size, ", got ", rank);
  const auto [group, device] = join(rank, size, file);
  const c10::DeviceGuard current(device);
  const auto floats = at::device(device).dtype(at::kFloat);

  // Batches may be unequal: rank r has the rewards 0 to r + 1.
  const auto [mean, variance, count] =
      assay::get_global_statistics(at::arange(rank + 2, floats), std::nullopt, group);

  // Each rank has its own shard of one gradient, and a copy of the whole of another.
  const at::Tensor shard = at::full({1}, rank + 3, floats);
  const at::Tensor whole = at::full({4}, 6, floats);
  const double norm = assay::clip_grad_norm({{.local = shard, .copies = 1}, {.local = whole}},
                                            /*max_norm=*/6.5, group);

  std::cout << "rank " << rank << " over " << group->getBackendName() << ": mean "
            << mean.item<double>() << ", variance " << variance.item<double>() << ", count "
            << count.item<double>() << ", norm " << norm << ", clipped shard "
            << shard.item<double>() << '\n';
  group->barrier()->wait();
  group->shutdown();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: sharded_norm RANK WORLD_SIZE FILE\n";
    return 2;
  }
  try {
    run(std::stoi(argv[1]), std::stoi(argv[2]), argv[3]);
  } catch (const std::exception& error) {
    std::cerr << "sharded_norm: " << error.what() << '\n';
    return 1;
  }
}
