#include "device.h"
#include "tests/impl/sampling_problems.h"

namespace assay::sampling {
namespace {

void top_p(Args args) {
  const Rows rows = args.probabilities;
  DeviceCopies copies;
  args.probabilities = copies.of(rows);
  args.filtered = copies.of(args.filtered, rows.count * rows.length, rows.dtype);
  args.last_kept = copies.of(args.last_kept, rows.count);
  top_p_cuda(args, nullptr);
  copies.copy_back();
}

using CudaTopP = DeviceTest;

TEST_F(CudaTopP, ShortRowsKeepWhatASortKeeps) { expect_exact(top_p, short_rows()); }

TEST_F(CudaTopP, LongRowsKeepWhatASortKeeps) { expect_exact(top_p, long_rows()); }

TEST_F(CudaTopP, BadRowsAreNaN) { expect_exact(top_p, bad_rows()); }

#ifdef ASSAY_EMULATED
TEST_F(CudaTopP, TheOrderOfThreadsDoesNotMatter) {
  in_another_order([] { expect_exact(top_p, short_rows()); });
}
#endif

}  // namespace
}  // namespace assay::sampling
