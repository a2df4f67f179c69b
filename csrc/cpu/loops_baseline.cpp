// The loops for any processor: SSE2 on x86-64, NEON on Arm.
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <cstring>
#include <type_traits>

#include "instruction.h"

namespace baseline {
#include "loops.h"
}
