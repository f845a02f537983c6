// The emulator must catch the mistakes that the kernel tests rely on it to catch.

#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

#include <vector>

#include "assay/cuda/launch.cuh"
#include "device.h"

namespace assay {
namespace {

using testing::ElementsAre;

template <class... Parameters, class... Arguments>
void run(void (*kernel)(Parameters...), int blocks, const Arguments&... arguments) {
  cuda::launch("test", kernel, blocks, 64, nullptr, arguments...);
}

__global__ void vote_and_count(unsigned* ballots, unsigned* count) {
  const unsigned ballot = __ballot_sync(~0U, __shfl_xor_sync(~0U, threadIdx.x, 1) % 33 == 0);
  __syncwarp();
  ballots[threadIdx.x / 32] = ballot;
  __threadfence();
  atomicAdd(count, 1);
}

TEST(Emulator, RunsEveryThreadAndExchangesWithinWarps) {
  std::vector<unsigned> ballots(2);
  unsigned count = 0;
  run(vote_and_count, 3, ballots.data(), &count);
  EXPECT_THAT(ballots, ElementsAre(2, 1));
  EXPECT_EQ(count, 3 * 64);
}

__global__ void pass_value(int value, bool barrier, int* out) {
  __shared__ int slot;
  if (threadIdx.x == 0) slot = value;
  if (barrier) __syncthreads();
  if (threadIdx.x == 63) *out = slot;
}

TEST(Emulator, ExposesAMissingBarrier) {
  const emulator::ScopedSchedule schedule({emulator::Order::kDescending});
  int out = 0;
  run(pass_value, 1, 1, true, &out);
  EXPECT_EQ(out, 1);
  run(pass_value, 1, 2, false, &out);
  EXPECT_NE(out, 2);
}

__global__ void skip_barrier() {
  if (threadIdx.x != 40) __syncthreads();
}

__global__ void split_barrier() {
  if (threadIdx.x < 32) __syncthreads();
  if (threadIdx.x >= 32) __syncthreads();
}

__global__ void skip_shuffle() {
  if (threadIdx.x != 5) __shfl_down_sync(~0U, 1, 1);
}

TEST(EmulatorDeathTest, RefusesMeetingsThatSomeThreadsMiss) {
  EXPECT_DEATH(run(skip_barrier, 1), "not every thread reached a barrier");
  EXPECT_DEATH(run(split_barrier, 1), "not every thread reached a barrier");
  EXPECT_DEATH(run(skip_shuffle, 1), "not every lane reached a warp operation");
}

__global__ void load_vector(const char* address, uint4* out) {
  *out = __ldg(reinterpret_cast<const uint4*>(address));
}

TEST(EmulatorDeathTest, RefusesMisalignedAndOutOfBoundsVectors) {
  const std::vector<char> bytes(32);
  uint4 out;
  EXPECT_DEATH(run(load_vector, 1, bytes.data() + 8, &out), "misaligned address");
  EXPECT_DEATH(run(load_vector, 1, bytes.data() + 32, &out), "heap-buffer-overflow");
}

__global__ void write_at(int* array, int index) { array[index] = 7; }

TEST(DeviceCopies, KeepTheirAlignmentAndChangeTheHostOnlyWhenCopiedBack) {
  std::vector<int> host{1, 2, 3, 4};
  DeviceCopies copies;
  int* const device = copies.of(&host[1], 2);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(device) % 16, 4);
  run(write_at, 1, device, 1);
  EXPECT_THAT(host, ElementsAre(1, 2, 3, 4));
  copies.copy_back();
  EXPECT_THAT(host, ElementsAre(1, 2, 7, 4));
}

TEST(DeviceCopies, FailATestThatWritesToAnInputOrBeforeAnArray) {
  std::vector<int> host(4);
  DeviceCopies input, output;
  run(write_at, 1, const_cast<int*>(input.of<const int>(host.data(), 4)), 3);
  EXPECT_NONFATAL_FAILURE(input.copy_back(), "wrote where it may not");
  run(write_at, 1, output.of(&host[1], 3), -1);
  EXPECT_NONFATAL_FAILURE(output.copy_back(), "wrote where it may not");
}

TEST(EmulatorDeathTest, KeepsTheHostOutOfDeviceMemoryAndKernelsInsideAnArray) {
  std::vector<int> host(4);
  DeviceCopies copies;
  int* const device = copies.of(host.data(), 3);
  EXPECT_DEATH(host[0] = device[0], "use-after-poison");
  run(write_at, 1, device, 2);
  EXPECT_DEATH(host[0] = device[0], "use-after-poison");
  EXPECT_DEATH(run(write_at, 1, device, 3), "heap-buffer-overflow");
  EXPECT_EQ(cudaMemcpy(host.data(), device, 16, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);
  EXPECT_EQ(cudaMemcpy(host.data(), device, 12, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
}

}  // namespace
}  // namespace assay
