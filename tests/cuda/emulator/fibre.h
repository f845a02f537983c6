#pragma once

#include <memory>

namespace assay::emulator {

// A function with a stack of its own, which can stop half way and go on later.
class Fibre {
 public:
  // `body` starts at the first resume(), and must never return.
  explicit Fibre(void (*body)());

  // Runs the body until it calls suspend().
  void resume();
  void suspend();

 private:
  void (*body_)();
  std::unique_ptr<char[]> stack_;
  bool started_ = false;
  // Buffers of __builtin_setjmp.
  void* inside_[5] = {};
  void* outside_[5] = {};
};

}  // namespace assay::emulator
