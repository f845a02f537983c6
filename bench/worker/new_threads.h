#pragma once

#include <sched.h>

namespace assay::bench {

// A new thread inherits the cores of the one that starts it. Until this is called with null, it
// gets these instead.
void start_new_threads_on(const cpu_set_t* cores);

}  // namespace assay::bench
