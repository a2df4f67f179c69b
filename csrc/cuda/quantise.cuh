// Scales for int8 and float8 output.
#pragma once

#include "tile.cuh"

// The bits of a magnitude sort as the magnitudes do, with NaN above all: it spreads, as in `amax`.
template <class Values>
float largest_magnitude(Values values) {
  unsigned largest = 0;
  for_each_vector([&](int step, int column) {
    const Floats vector = values(step, column);
#pragma unroll
    for (int i = 0; i < kVector; ++i) largest = max(largest, __float_as_uint(vector.at[i]) & 0x7fffffffu);
  });
#pragma unroll
  for (int offset = (kThreads < kWarp ? kThreads : kWarp) / 2; offset > 0; offset /= 2) {
    largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, offset));
  }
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
