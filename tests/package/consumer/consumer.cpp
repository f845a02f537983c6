#include <ATen/ops/zeros.h>
#include <assay/grads/grads.h>
#include <assay/loading/read.h>
#include <assay/logits/logits.h>
#include <assay/lora/lora.h>
#include <assay/operator/choice.h>
#include <assay/sampling/sampling.h>
#include <assay/stats/stats.h>
#include <assay/training/training.h>

#include <cstdio>

int main() try {
  std::printf("%.6f\n", assay::entropy_from_logits(at::zeros({1, 2})).item<double>());
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
