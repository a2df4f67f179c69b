// The kernels for any processor: SSE2 on x86-64, NEON on Arm.
#include <cstring>

#include "job.h"

namespace baseline {
#include "kernels.h"
}
