#pragma once

namespace assay {

// Whether operators use their tuned kernels (the default) or their plain ATen versions. The choice
// holds for the whole process, because backward passes run on autograd's own threads.
bool tuned_kernels_enabled();
void enable_tuned_kernels(bool enabled);

// Whether this build has the CUDA kernels. Without them CUDA tensors get the ATen versions.
bool built_with_cuda();

}  // namespace assay
