#include "tests/rehearsal/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <system_error>
#include <vector>

#include "tests/rehearsal/streams.h"

namespace assay::rehearsal {
namespace {

constexpr int64_t kAddressSpace = int64_t{1} << 38, kAlignment = 512;

// One file in memory, mapped twice.
struct Arena {
  struct Block {
    int stream;
    int64_t bytes;

    std::pair<int, uint64_t> bin() const { return {stream, std::bit_ceil<uint64_t>(bytes)}; }
  };

  Arena() {
    const int file = memfd_create("rehearsal", MFD_CLOEXEC);
    const auto map = [&](int protection) {
      void* address = mmap(nullptr, kAddressSpace, protection, MAP_SHARED, file, 0);
      if (address == MAP_FAILED || ftruncate(file, kAddressSpace) != 0) {
        throw std::system_error(errno, std::generic_category(), "cannot map the device's memory");
      }
      return static_cast<char*>(address);
    };
    device = map(PROT_NONE);
    host = map(PROT_READ | PROT_WRITE);
    close(file);
    const char* mebibytes = std::getenv("ASSAY_REHEARSAL_MIB");
    usage.capacity = std::stoll(mebibytes != nullptr ? mebibytes : "4096") << 20;
  }

  std::mutex mutex;
  char *device, *host;
  uint64_t used = 0;
  Usage usage{};
  std::map<void*, Block> blocks;
  std::map<std::pair<int, uint64_t>, std::vector<void*>> spare;
  std::map<const char*, std::pair<std::shared_ptr<void>, int64_t>> pinned;
};

// Never destroyed: tensors are freed until the process ends.
Arena& arena() {
  static Arena& one = *new Arena;
  return one;
}

}  // namespace

void* allocate(int64_t bytes) {
  Arena& memory = arena();
  const std::scoped_lock lock(memory.mutex);
  const Arena::Block block{current_stream(), (bytes + kAlignment - 1) / kAlignment * kAlignment};
  if (memory.usage.now + block.bytes > memory.usage.capacity) return nullptr;
  std::vector<void*>& spare = memory.spare[block.bin()];
  if (spare.empty()) {
    spare.push_back(memory.device + memory.used);
    memory.used += block.bin().second;
  }
  void* address = spare.back();
  spare.pop_back();
  memory.blocks[address] = block;
  memory.usage.peak = std::max(memory.usage.peak, memory.usage.now += block.bytes);
  return address;
}

void release(void* block) {
  const std::scoped_lock lock(arena().mutex);
  if (const auto found = arena().blocks.extract(block)) {
    arena().spare[found.mapped().bin()].push_back(block);
    arena().usage.now -= found.mapped().bytes;
  }
}

Usage usage() {
  const std::scoped_lock lock(arena().mutex);
  return arena().usage;
}

void reset_peak() {
  const std::scoped_lock lock(arena().mutex);
  arena().usage.peak = arena().usage.now;
}

void* host_address(const void* on_device) {
  if (on_device == nullptr) return nullptr;
  return arena().host + (static_cast<const char*>(on_device) - arena().device);
}

void run_kernel(const std::function<void()>& kernel) {
  mprotect(arena().device, kAddressSpace, PROT_READ | PROT_WRITE);
  kernel();
  // Without the pages that it touched, protection changes quickly. The file keeps their contents.
  madvise(arena().device, kAddressSpace, MADV_DONTNEED);
  mprotect(arena().device, kAddressSpace, PROT_NONE);
}

void* allocate_pinned(int64_t bytes) {
  const std::shared_ptr<char[]> block(new char[bytes]);
  const std::scoped_lock lock(arena().mutex);
  arena().pinned[block.get()] = {block, bytes};
  return block.get();
}

void release_pinned(void* block) {
  const std::scoped_lock lock(arena().mutex);
  arena().pinned.erase(static_cast<const char*>(block));
}

std::shared_ptr<void> pinned_owner(const void* address) {
  const std::scoped_lock lock(arena().mutex);
  const auto* byte = static_cast<const char*>(address);
  const auto after = arena().pinned.upper_bound(byte);
  if (after == arena().pinned.begin()) return nullptr;
  const auto& [start, block] = *std::prev(after);
  return byte <= start + block.second ? block.first : nullptr;
}

}  // namespace assay::rehearsal
