#pragma once

#include <memory>

namespace assay::emulator {

// A function with a stack of its own, which can stop half way and go on later.
class Fibre {
 public:
  // Stands for the caller's own stack.
  Fibre() = default;
  // `body` starts when the fibre is first switched to, and must never return.
  explicit Fibre(void (*body)());

  // Called on the fibre that is running. It returns when another switches back.
  void switch_to(Fibre& next);

 private:
  void (*body_)() = nullptr;  // Until it has started.
  std::unique_ptr<char[]> stack_;
  void* place_[5] = {};  // A buffer of __builtin_setjmp.
};

}  // namespace assay::emulator
