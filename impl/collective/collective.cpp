#include "assay/collective/collective.h"

#include <ATen/ops/empty.h>

#include <vector>

namespace assay {
namespace {

void wait_plainly(c10d::Work& work) { work.wait(); }

void (*wait_for)(c10d::Work&) = wait_plainly;

}  // namespace

void wait_for_collectives_with(void (*wait)(c10d::Work&)) { wait_for = wait; }

int world_size(const Group& group) { return group ? group->getSize() : 1; }

at::Tensor all_gather(const at::Tensor& mine, const Group& group) {
  const int world = world_size(group);
  if (world == 1) return mine.unsqueeze(0);
  at::Tensor flat = mine.contiguous().view(-1);
  at::Tensor all = at::empty({world * mine.numel()}, mine.options());
  wait_for(*group->_allgather_base(all, flat));
  std::vector<int64_t> shape = mine.sizes().vec();
  shape.insert(shape.begin(), world);
  return all.view(shape);
}

void all_reduce_sum(const at::Tensor& tensor, const Group& group) {
  if (world_size(group) == 1) return;
  std::vector<at::Tensor> tensors{tensor};
  wait_for(*group->allreduce(tensors));
}

}  // namespace assay
