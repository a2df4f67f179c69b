// All the loops. Included once for each instruction set, inside its namespace; hence no include guards.

// clang-format off
#if defined(__aarch64__)
#define FASTNORM_LANES 4
#else
#define FASTNORM_LANES 8
#endif

// Torch's own reductions use this width, with AVX-512 too, and that fixes the order of their sums.
namespace eager {
#include "simd.h"
#include "formats.h"
#include "expressions.h"
#include "row_sum.h"
#include "moments.h"
}

// The steps that take each column by itself give the same bits at any width.
#if defined(FASTNORM_AVX512)
#undef FASTNORM_LANES
#define FASTNORM_LANES 16
#endif
#include "simd.h"
#include "formats.h"
#include "expressions.h"
#include "columns.h"
#include "catalogue.h"
// clang-format on
