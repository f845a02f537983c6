#include "assay/collective/collective.h"

#include <ATen/ops/empty.h>

#include <vector>

namespace assay {
namespace {

void run_plainly(c10::function_ref<void()> collective) { collective(); }

auto* run_collective = run_plainly;

}  // namespace

void run_collectives_with(void (*run)(c10::function_ref<void()>)) { run_collective = run; }

int world_size(const Group& group) { return group ? group->getSize() : 1; }

at::Tensor all_gather(const at::Tensor& mine, const Group& group) {
  const int world = world_size(group);
  if (world == 1) return mine.unsqueeze(0);
  at::Tensor flat = mine.contiguous().view(-1);
  at::Tensor all = at::empty({world * mine.numel()}, mine.options());
  run_collective([&] { group->_allgather_base(all, flat)->wait(); });
  std::vector<int64_t> shape = mine.sizes().vec();
  shape.insert(shape.begin(), world);
  return all.view(shape);
}

void all_reduce_sum(const at::Tensor& tensor, const Group& group) {
  if (world_size(group) == 1) return;
  std::vector<at::Tensor> tensors{tensor};
  run_collective([&] { group->allreduce(tensors)->wait(); });
}

}  // namespace assay
