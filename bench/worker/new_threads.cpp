#include "bench/worker/new_threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

namespace {

std::atomic<const cpu_set_t*> chosen = nullptr;

}  // namespace

void assay::bench::start_new_threads_on(const cpu_set_t* cores) { chosen = cores; }

extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*body)(void*), void* argument) noexcept {
  static const auto create =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  const cpu_set_t* cores = chosen;
  if (cores == nullptr) return create(thread, attributes, body, argument);
  cpu_set_t own{};
  sched_getaffinity(0, sizeof own, &own);
  sched_setaffinity(0, sizeof *cores, cores);
  const int error = create(thread, attributes, body, argument);
  sched_setaffinity(0, sizeof own, &own);
  return error;
}
