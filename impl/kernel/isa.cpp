#include "assay/kernel/isa.h"

#include <hwy/targets.h>

namespace assay {

const char* cpu_instruction_set() {
  return hwy::TargetName(hwy::SupportedAndGeneratedTargets().front());
}

}  // namespace assay
