#include "device.h"
#include "tests/impl/sampling_problems.h"

namespace assay::sampling {
namespace {

// `around` is given the device's arguments, and the launch.
template <typename Around>
void top_p_within(Args args, const Around& around) {
  const Rows rows = args.probabilities;
  DeviceCopies copies;
  args.probabilities = copies.of(rows);
  args.filtered = copies.of(args.filtered, rows.count * rows.length, rows.dtype);
  args.last_kept = copies.of(args.last_kept, rows.count);
  std::vector<unsigned char> bytes(top_p_cuda_workspace_bytes(args), 0xFF);
  void* const workspace = copies.of(bytes.data(), std::ssize(bytes));
  around(args, [&] { top_p_cuda(args, workspace, nullptr); });
  copies.copy_back();
}

void top_p(const Args& args) {
  top_p_within(args, [](const Args&, const auto& launch) { launch(); });
}

using CudaTopP = DeviceTest;

TEST_F(CudaTopP, ShortRowsKeepWhatASortKeeps) { expect_exact(top_p, short_rows()); }

TEST_F(CudaTopP, LongRowsKeepWhatASortKeeps) { expect_exact(top_p, long_rows()); }

TEST_F(CudaTopP, BadRowsAreNaN) { expect_exact(top_p, bad_rows()); }

#ifdef ASSAY_EMULATED
TEST_F(CudaTopP, TheOrderOfThreadsDoesNotMatter) {
  in_another_order([] { expect_exact(top_p, short_rows()); });
  in_another_order([] { expect_exact(top_p, {long_rows().back()}); });
}

TEST_F(CudaTopP, ALongRowIsSpreadOverBlocksAndReadThreeTimes) {
  constexpr int64_t kLength = 151'936;
  const std::vector<double> values = powers(kLength, 8);
  const std::vector<float> row(values.begin(), values.end());
  std::vector<float> filtered(kLength);
  int64_t last_kept = 0;
  top_p_within({matrix_rows(row.data(), DType::kFloat32, 1, kLength, 0),
                {0.9, 1},
                0,
                filtered.data(),
                &last_kept},
               [&](const Args& args, const auto& launch) {
                 const emulator::Meter meter(args.probabilities.data, kLength * sizeof(float));
                 launch();
                 EXPECT_EQ(meter.reads(), 3);
                 EXPECT_EQ(meter.launches, 6);
                 EXPECT_GE(meter.most_blocks, 32);
               });
}
#endif

}  // namespace
}  // namespace assay::sampling
