#include "assay/operator/choice.h"

#include <atomic>

#include "assay/operator/accelerator.h"

namespace assay {
namespace {

std::atomic<bool> tuned{true};

}  // namespace

bool tuned_kernels_enabled() { return tuned.load(std::memory_order_relaxed); }

void enable_tuned_kernels(bool enabled) { tuned.store(enabled, std::memory_order_relaxed); }

bool built_with_cuda() { return has_kernels(c10::DeviceType::CUDA); }

}  // namespace assay
