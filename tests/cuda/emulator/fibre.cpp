// swapcontext makes a system call at every switch, and a test switches millions of times. So
// ucontext only enters a new stack, and the compiler's own setjmp does the rest. This file is
// built without sanitizers, which would take each jump for the end of a stack.

#include "fibre.h"

#include <ucontext.h>

#include <cstddef>

namespace assay::emulator {
namespace {

constexpr size_t kStackBytes = size_t{128} << 10;

// __builtin_longjmp may not share a function with its __builtin_setjmp.
[[noreturn, gnu::noinline]] void jump(void** target) { __builtin_longjmp(target, 1); }

[[noreturn, gnu::noinline]] void enter(void (*body)(), char* stack) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, body, 0);
  setcontext(&context);
  __builtin_trap();
}

}  // namespace

Fibre::Fibre(void (*body)()) : body_(body), stack_(new char[kStackBytes]) {}

void Fibre::resume() {
  if (__builtin_setjmp(outside_) != 0) return;
  if (started_) jump(inside_);
  started_ = true;
  enter(body_, stack_.get());
}

void Fibre::suspend() {
  if (__builtin_setjmp(inside_) == 0) jump(outside_);
}

}  // namespace assay::emulator
