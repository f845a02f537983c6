// What Torch asks of an accelerator: allocators, streams and events. And assay's kernels for it.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <cstring>

#include "assay/cuda/kernels.h"
#include "assay/operator/accelerator.h"
#include "emulator.h"
#include "tests/rehearsal/memory.h"
#include "tests/rehearsal/streams.h"

namespace assay::rehearsal {
namespace {

using Clock = std::chrono::steady_clock;
constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

c10::Device only_device() { return {kType, 0}; }
c10::Stream stream_with(int64_t id) { return c10::Stream(c10::Stream::UNSAFE, only_device(), id); }
int id_of(const c10::Stream& stream) { return static_cast<int>(stream.id()); }

void copy_bytes(void* to, const void* from, size_t bytes) {
  run_to(end_of(current_stream()));
  if (bytes > 0) std::memcpy(host_address(to), host_address(from), bytes);
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes == 0 ? nullptr : rehearsal::allocate(static_cast<int64_t>(bytes));
    TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr || bytes == 0, "out of memory: ", bytes,
                     " bytes were asked for, with ", usage().now, " of ", usage().capacity,
                     " in use");
    return {block, block, &release, only_device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    copy_bytes(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream stream) override {
    run_to(end_of(id_of(stream)));
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = usage().now;
    stats.allocated_bytes[0].peak = stats.reserved_bytes[0].peak = usage().peak;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { reset_peak(); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {usage().capacity - usage().now, usage().capacity};
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = allocate_pinned(static_cast<int64_t>(bytes));
    return {block, block, &release_pinned, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct Event {
  Mark mark;
  std::shared_ptr<Clock::time_point> reached;
};

Event& event_at(void* event) { return *static_cast<Event*>(event); }

// Asking whether work is done runs it, or a loop that asks would never end.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return only_device(); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "there is no device ", device);
  }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return only_device();
  }

  c10::Stream getStream(c10::Device) const override { return stream_with(current_stream()); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream_with(0); }
  c10::Stream getNewStream(c10::Device, int) const override {
    static std::atomic<int> made = 0;
    return stream_with(1 + made++ % (kStreams - 1));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_with(std::exchange(current_stream(), id_of(stream)));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    ++counts().waits;
    run_to(end_of(id_of(stream)));
  }
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    ++counts().waits;
    for (int stream = 0; stream < kStreams; ++stream) run_to(end_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) *event = new Event;
    const auto reached = std::make_shared<Clock::time_point>();
    const bool at_once = is_idle(id_of(stream));
    event_at(*event) = {enqueue(id_of(stream), [reached] { *reached = Clock::now(); }), reached};
    if (at_once) synchronizeEvent(*event);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) run_to(event_at(event).mark);
  }
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  // The awaited work overtakes all that the waiting stream has queued, as it may on a GPU.
  void block(void* event, const c10::Stream&) const override { synchronizeEvent(event); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto passed = *event_at(end).reached - *event_at(start).reached;
    return std::chrono::duration<double, std::milli>(passed).count();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void* data) const override { return pinned_owner(data) != nullptr; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static PinnedAllocator allocator;
    return &allocator;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DataPtr data = storage.allocator()->allocate(bytes);
    copy_bytes(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

void launch(void* stream, const std::function<void()>& grid) {
  enqueue(static_cast<int>(reinterpret_cast<intptr_t>(stream)), [grid] { run_kernel(grid); });
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int64_t assay_rehearsal_launches() {
  return counts().launches;
}

extern "C" [[gnu::visibility("default")]] int64_t assay_rehearsal_waits() { return counts().waits; }

extern "C" [[gnu::visibility("default")]] void assay_rehearsal_illegal_access() {
  enqueue(current_stream(), [] { throw std::runtime_error("an illegal memory access"); });
}

extern "C" [[gnu::visibility("default")]] void assay_rehearsal_install() {
  static Allocator allocator;
  c10::SetAllocator(kType, &allocator);
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  emulator::launcher = &launch;
  register_kernels(kType, cuda::Kernels{});
}

}  // namespace assay::rehearsal
