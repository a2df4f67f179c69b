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

template <int Width, class Values>
float largest_magnitude(const Row& row, Values values) {
  unsigned largest = 0;
  for_each_vector<Width>(row, [&](Place at) {
    const Floats vector = values(at).floats();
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

// Calls use(divide), where divide(values) gives quotients that round to the same codes as values / scale.
//
// For a moderate scale that takes a third of the time: the row shares the reciprocal, and one correction by the exact
// remainder rounds each quotient properly. Far beyond the largest code the correction could turn an infinity into NaN,
// so it is left out there. Knowing the `largest` magnitude among the values saves that test.
template <class Use, class... Largest>
void with_divisor(float scale, Use use, Largest... largest) {
  constexpr float kFar = 1024.f;
  const float estimate = __fdividef(1.f, scale);
  const float reciprocal = fmaf(estimate, fmaf(-scale, estimate, 1.f), estimate);
  const auto quickly = [&](float value) {
    const float rough = __fmul_rn(value, reciprocal);
    const float corrected = fmaf(-reciprocal, fmaf(scale, rough, -value), rough);
    return sizeof...(largest) || fabsf(rough) < kFar ? corrected : rough;
  };
  if (scale > 0x1p-60f && scale < 0x1p60f && ((largest < kFar * scale) && ...)) {
    use([&](auto values) { return elementwise<float32>(quickly, values); });
  } else {
    use([&](auto values) { return elementwise<float32>([&](float value) { return value / scale; }, values); });
  }
}
