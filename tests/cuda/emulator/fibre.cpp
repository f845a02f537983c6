// swapcontext makes a system call at every switch, and a test switches millions of times. So
// ucontext only enters a new stack, and the compiler's own setjmp does the rest. This file is
// built without sanitizers, which would take each jump for the end of a stack.

#include "fibre.h"

#include <ucontext.h>

#include <cstddef>
#include <utility>

namespace assay::emulator {
namespace {

constexpr size_t kStackBytes = size_t{128} << 10;

// __builtin_longjmp may not share a function with its __builtin_setjmp.
[[noreturn, gnu::noinline]] void jump(void** target) { __builtin_longjmp(target, 1); }

[[noreturn, gnu::noinline]] void enter(void (*body)(), char* stack) {
  static ucontext_t context;
  // Otherwise the tops of all stacks would compete for the same few lines of the cache.
  static size_t stagger = 0;
  stagger = (stagger + 704) % 4096;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes - stagger;
  makecontext(&context, body, 0);
  setcontext(&context);
  __builtin_trap();
}

}  // namespace

Fibre::Fibre(void (*body)()) : body_(body), stack_(new char[kStackBytes]) {}

void Fibre::switch_to(Fibre& next) {
  if (__builtin_setjmp(place_) != 0) return;
  if (next.body_ == nullptr) jump(next.place_);
  enter(std::exchange(next.body_, nullptr), next.stack_.get());
}

}  // namespace assay::emulator
