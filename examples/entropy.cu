// A candidate in CUDA, forward only. It has been compiled, and never run.
//
//   assay run entropy_from_logits --candidate entropy_from_logits=examples/entropy.cu:entropy
//
// supports: dtypes=float32,bfloat16,float16 layouts=contiguous gradients=false

#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

namespace {

constexpr int kThreads = 512;

// Every thread of the block gets the result.
template <typename Combine>
__device__ float reduce(float value, Combine combine) {
  __shared__ float values[kThreads];
  values[threadIdx.x] = value;
  __syncthreads();
  for (int half = kThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half)
      values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
    __syncthreads();
  }
  value = values[0];
  __syncthreads();
  return value;
}

// A block reads one row twice: for its maximum, then for the sums.
template <typename T>
__global__ void entropy_of_row(const T* logits, T* out, int64_t vocabulary) {
  const T* row = logits + blockIdx.x * vocabulary;
  float top = -INFINITY;
  for (int64_t i = threadIdx.x; i < vocabulary; i += kThreads)
    top = fmaxf(top, static_cast<float>(row[i]));
  top = reduce(top, [](float a, float b) { return fmaxf(a, b); });

  float mass = 0, moment = 0;
  for (int64_t i = threadIdx.x; i < vocabulary; i += kThreads) {
    const float x = static_cast<float>(row[i]) - top, weight = expf(x);
    mass += weight;
    if (weight != 0) moment += weight * x;  // 0 * -inf would be NaN.
  }
  const auto add = [](float a, float b) { return a + b; };
  mass = reduce(mass, add);
  moment = reduce(moment, add);
  if (threadIdx.x == 0) out[blockIdx.x] = static_cast<T>(logf(mass) - moment / mass);
}

}  // namespace

at::Tensor entropy(const at::Tensor& logits, int64_t /*chunk_size*/) {
  at::Tensor out = at::empty(logits.sizes().slice(0, logits.dim() - 1), logits.options());
  if (out.numel() == 0) return out;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kBFloat16, at::kHalf, logits.scalar_type(), "entropy", [&] {
    entropy_of_row<<<out.numel(), kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(
        logits.const_data_ptr<scalar_t>(), out.mutable_data_ptr<scalar_t>(), logits.size(-1));
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}
