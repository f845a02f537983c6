// This program has no CUDA kernels, so it links only if a build without them names none.
#include <gtest/gtest.h>

#include "assay/operator/accelerator.h"

TEST(WithoutCuda, AGpuHasNoKernels) { EXPECT_FALSE(assay::has_kernels(c10::DeviceType::CUDA)); }
