// All the kernels. Included once for each instruction set, inside its namespace; hence no include guards.

// clang-format off
#if defined(__aarch64__)
#define FASTNORM_LANES 4
#else
#define FASTNORM_LANES 8
#endif

// Torch's own reductions use this width, with AVX-512 too, and that fixes the order of their sums.
namespace eager {
#include "simd.h"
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
#include "rows.h"
#include "rms_norm.h"
#include "rms_backward.h"
#include "layer_norm.h"
// clang-format on

void run_rows(const Job& job, Index first, Index last, float* scratch) {
  if (job.options.backward) {
    RmsBackward kernel(job, scratch);
    for (; first < last; ++first) kernel.run(first);
  } else if (job.options.kind == Kind::layer) {
    LayerNorm kernel(job, scratch);
    for (; first + LayerNorm::kBatch <= last; first += LayerNorm::kBatch) kernel.run<LayerNorm::kBatch>(first);
    for (; first < last; ++first) kernel.run<1>(first);
  } else {
    RmsNorm kernel(job, scratch);
    for (; first < last; ++first) kernel.run(first);
  }
}
