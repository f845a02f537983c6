// A short row stays in a multiprocessor's cache, so one block takes it through all the rounds of
// the search in one launch. slices.cuh spreads a long one over many blocks.

#include <cuda_runtime.h>

#include <cstdint>

#include "assay/cuda/launch.cuh"
#include "assay/sampling/kernel.h"
#include "assay/sampling/slices.cuh"

namespace assay::sampling {
namespace {

template <typename T>
bool is_short(const Rows& rows) {
  constexpr int64_t kShortBytes = 40 << 10;
  static_assert(sizeof(Bins<T>) + cuda::kVectorBytes <= kShortBytes);
  return rows.length * int64_t{sizeof(T)} <= kShortBytes;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2) filter_rows(const Args args) {
  __shared__ Bins<T> bins;
  for (int64_t index = blockIdx.x; index < args.probabilities.count; index += gridDim.x) {
    const Row<T> row = input_row<T>(args, index);
    const auto for_each_key = [&](auto visit) {
      row.template for_each_key<kThreads>(0, row.length, visit);
    };
    const Cut<T> cut = cut_of<T>(
        args, finish_search<kThreads>(begin_search<T>(row.length), args.goal, for_each_key, bins));
    if (threadIdx.x == 0) args.last_kept[index] = kBadRow;
    write_columns(args, index, -cuda::skew(output_row<T>(args, index)), row.length, cut,
                  {INT64_MAX, cut.ties});
  }
}

}  // namespace

size_t top_p_cuda_workspace_bytes(const Args& args) {
  return visit_dtype(args.probabilities.dtype, [&]<typename T>(std::type_identity<T>) {
    return is_short<T>(args.probabilities) ? 0 : Slices<T>(args, nullptr).workspace_bytes();
  });
}

void top_p_cuda(const Args& args, void* workspace, void* stream) {
  const auto on = static_cast<cudaStream_t>(stream);
  visit_dtype(args.probabilities.dtype, [&]<typename T>(std::type_identity<T>) {
    if (!is_short<T>(args.probabilities)) return filter_slices(Slices<T>(args, workspace), on);
    cuda::launch("top_p_logits", filter_rows<T>, args.probabilities.count, kThreads, on, args);
  });
}

}  // namespace assay::sampling
