// The sum of a row's kMeasuredWidth terms, in the order of eager PyTorch's `mean` (docs/numerics.md).
//
// A lane keeps kLaneVector running sums, so the term of column c joins running sum c % kRoundWidth.
// `terms` is a function of a Place.
#pragma once

#include "fold.cuh"

constexpr bool kStaged = kStepWidth > kRoundWidth;

inline Total lane_total(const float* running) {
  float total = running[0];
#pragma unroll
  for (int i = 1; i < kLaneVector; ++i) total += running[i];
  return {total};
}

// Every running sum stays within one thread.
template <class Terms>
float sum_in_place(const Row& row, Terms terms) {
  Floats running[kSets] = {};
  for_each_vector<kMeasuredWidth>(row, [&](Place at) { running[at.step % kSets] += terms(at).floats(); });
  return fold_lanes<Total>([&](int set, int lane) { return lane_total(running[set].at + lane * kLaneVector); }).value;
}

// Not a template, so that a kernel's sums share the memory.
inline float4* stage() {
  __shared__ float4 quads[kRowsPerBlock][kStaged ? (kMeasuredWidth + 3) / 4 : 1];
  return quads[row_in_block()];
}

// More threads load the row than eager has lanes, so they hand the terms over through shared memory.
template <class Terms>
float sum_staged(const Row& row, Terms terms) {
  static_assert(kLaneVector == 4 && kThreads >= kAllLanes);
  constexpr int kQuads = kMeasuredWidth / 4;
  float4* quads = stage();
  for_each_vector<kMeasuredWidth>(row, [&](Place at) {
    const Floats values = terms(at).floats();
#pragma unroll
    for (int i = 0; i < kVector; i += 4) {
      quads[(at.column + i) / 4] = {values.at[i], values.at[i + 1], values.at[i + 2], values.at[i + 3]};
    }
  });
  __syncthreads();
  const auto sum_lane = [&](auto publish) {
    if (threadIdx.x >= kAllLanes) return;
    float running[4] = {};
#pragma unroll
    for (int first = 0; first < kQuads; first += kAllLanes) {
      if (first + kAllLanes > kQuads && first + threadIdx.x >= kQuads) break;
      const float4 quad = quads[first + threadIdx.x];
      running[0] += quad.x, running[1] += quad.y, running[2] += quad.z, running[3] += quad.w;
    }
    publish(threadIdx.x, lane_total(running));
  };
  return fold_through_shared(Total{}, sum_lane).value;
}

// Rows that are not whole quads. Eager reads quads at 16-byte boundaries of its tensor of terms, and gives
// the terms before the first and after the last to single lanes.
template <class Terms>
float sum_ragged(const Row& row, Terms terms) {
  static_assert(!kResident && kVector == 1 && kThreads == kAllLanes);
  const auto term = [&](int column) { return terms(Place{0, column})[0]; };
  const int lane = threadIdx.x;
  const int misplaced = kExact ? row.number * kMeasuredWidth % 4 : 0;
  const int head = misplaced ? 4 - misplaced : 0;
  const int tail = head + (kMeasuredWidth - head) / 4 * 4;

  float running[4] = {};
  if (misplaced && lane >= misplaced && lane < 4) running[0] = __fadd_rn(0.f, term(lane - misplaced));
  for (int column = head + 4 * lane; column < tail; column += kRoundWidth) {
#pragma unroll
    for (int i = 0; i < 4; ++i) running[i] = __fadd_rn(running[i], term(column + i));
  }
  if (tail + lane < kMeasuredWidth) running[0] = __fadd_rn(running[0], term(tail + lane));
  return fold_through_shared(Total{}, [&](auto publish) { publish(lane, lane_total(running)); }).value;
}

template <class Terms>
float row_sum(const Row& row, Terms terms) {
  if constexpr (kVector < kLaneVector) {
    return sum_ragged(row, terms);
  } else if constexpr (kStaged) {
    return sum_staged(row, terms);
  } else {
    return sum_in_place(row, terms);
  }
}

inline float mean_of(const Row& row, float sum) { return __fmul_rn(sum, row.job.mean_factor); }
