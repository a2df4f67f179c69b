// Finding and applying the scales of int8 and float8 output.
#pragma once

#include "tile.cuh"

// The bits of a magnitude sort as the magnitudes do, with NaN above all: it spreads, as in `amax`.
inline unsigned larger_magnitude(unsigned largest, float value) {
#if __CUDA_ARCH__ >= 800
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(__uint_as_float(largest)), "f"(fabsf(value)));
  return __float_as_uint(larger);
#else
  return max(largest, __float_as_uint(value) & 0x7fffffffu);
#endif
}

inline unsigned largest_in_warp(unsigned value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kThreads >= kWarp) return __reduce_max_sync(kWholeWarp, value);
#endif
#pragma unroll
  for (int offset = (kThreads < kWarp ? kThreads : kWarp) / 2; offset > 0; offset /= 2) {
    value = max(value, __shfl_xor_sync(kWholeWarp, value, offset));
  }
  return value;
}

template <class Values>
float largest_magnitude(Values values) {
  unsigned largest = 0;
  for_each_vector([&](int step, int column) {
    const Floats vector = values(step, column);
#pragma unroll
    for (int i = 0; i < kVector; ++i) largest = larger_magnitude(largest, vector.at[i]);
  });
  largest = largest_in_warp(largest);
  if constexpr (kThreads > kWarp) {
    constexpr int kWarps = (kThreads + kWarp - 1) / kWarp;
    __shared__ unsigned by_warp[kRowsPerBlock][kWarps];
    if (threadIdx.x % kWarp == 0) by_warp[row_in_block()][threadIdx.x / kWarp] = largest;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) largest = max(largest, by_warp[row_in_block()][warp]);
  }
  return __uint_as_float(largest);
}

// The scale that takes the row's largest magnitude to the format's. It is never 0.
template <class Format, class Values>
float fitting_scale(Values values) {
  constexpr float kSmallestNormal = 0x1p-126f;
  const float scale = largest_magnitude(values) / Format::kLargest;
  return scale < kSmallestNormal ? kSmallestNormal : scale;
}

// A row's scale.
class Divisor {
 public:
  explicit Divisor(float scale) : scale_(scale) {
    const float estimate = __fdividef(1.f, scale);
    reciprocal_ = fmaf(estimate, fmaf(-scale, estimate, 1.f), estimate);
  }

  Floats divide(Floats values) const { return values / scale_; }

  bool is_moderate() const { return scale_ > 0x1p-60f && scale_ < 0x1p60f; }

  // For a moderate scale: the same codes at a third of the cost. The reciprocal is shared, and one correction by
  // the exact remainder rounds each quotient properly.
  Floats divide_quickly(Floats values) const {
    return Floats::from([&](int i) {
      const float rough = values.at[i] * reciprocal_;
      const float corrected = fmaf(-reciprocal_, fmaf(scale_, rough, -values.at[i]), rough);
      // Far beyond the largest code the correction could turn an infinity into NaN.
      return kFindsScale || fabsf(rough) < 1024.f ? corrected : rough;
    });
  }

 private:
  float scale_, reciprocal_;
};
