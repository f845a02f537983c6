#pragma once

// CUDA's execution model on one host thread, so that a C++ compiler can build a .cu file and run
// its kernels without a GPU. Blocks run one after another. The threads of a block are fibres, and
// a warp runs as far as it can before the next one starts, so a missing barrier gives a wrong
// result every time. Grids and blocks have one dimension.

#include <array>
#include <cstdint>
#include <functional>

namespace assay::emulator {

inline constexpr int kLanes = 32;

// The order in which blocks, warps and lanes take turns. No result may depend on it.
enum class Order : uint8_t { kAscending, kDescending };

struct Schedule {
  Order order = Order::kAscending;
  // Runs only this many blocks of each grid, to sample one that is too large to emulate.
  unsigned max_blocks = ~0U;
};

// Sets the schedule of all launches during its lifetime.
class ScopedSchedule {
 public:
  explicit ScopedSchedule(Schedule schedule);
  ScopedSchedule(const ScopedSchedule&) = delete;
  ScopedSchedule& operator=(const ScopedSchedule&) = delete;
  ~ScopedSchedule();

 private:
  Schedule previous_;
};

// Counts, during its lifetime, the launches and the traffic of one array. It sees the accesses that
// go through __ldg, __ldca and __stwb, as all of a kernel's vectors do.
class Meter {
 public:
  Meter(const void* array, int64_t bytes);
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter();

  // In multiples of the array.
  double reads() const { return static_cast<double>(read_) / static_cast<double>(bytes_); }
  double writes() const { return static_cast<double>(written_) / static_cast<double>(bytes_); }

  void access(const void* address, int64_t bytes, bool is_write) {
    if (reinterpret_cast<uintptr_t>(address) - begin_ < bytes_)
      (is_write ? written_ : read_) += bytes;
  }

  int launches = 0;
  unsigned most_blocks = 0;
  int64_t matrix_instructions = 0;

 private:
  uintptr_t begin_, bytes_;
  int64_t read_ = 0, written_ = 0;
};
inline Meter* meter = nullptr;

// Runs `thread` once for each thread of the grid.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& thread);

// Is given each launch. It runs the grid at once, unless a device with streams has replaced it.
inline void run_at_once(void* /*stream*/, const std::function<void()>& grid) { grid(); }
inline auto* launcher = &run_at_once;

// Is called with true before each grid runs, and with false after it.
inline void watch_nothing(bool /*running*/) {}
inline auto* grid_watcher = &watch_nothing;

// The two meeting points. Every thread of the block, or every lane of the warp, must arrive from
// the same `line`; otherwise the program aborts. That is stricter than a GPU, which lets threads
// that have returned stay away.
void meet_block(int line);
void meet_warp(unsigned mask, uint64_t value, int line);
// The value that each lane brought to the warp's last meeting.
inline std::array<uint64_t, kLanes> exchanged;

// PTX's mma.m16n8k16 on bfloat16, for the whole warp. Like a tensor core, it cuts its float32 sums
// off and does not round them.
void multiply_add(std::array<float, 4>& sums, const std::array<uint32_t, 4>& left,
                  const std::array<uint32_t, 2>& right, int line = __builtin_LINE());

}  // namespace assay::emulator
