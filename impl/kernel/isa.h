#pragma once

namespace assay {

// The instruction set that the CPU kernels dispatch to on this machine, such as "AVX2".
const char* cpu_instruction_set();

}  // namespace assay
