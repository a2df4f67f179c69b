// A row's mean and variance as torch's own LayerNorm and RMSNorm kernels find them (docs/numerics.md).
// Each fmaf below is one that nvcc forms in those kernels. The _rn functions keep it from forming others here.
#pragma once

#include "fold.cuh"

// Counts that are the same in every thread are compile-time constants, and so are their reciprocals.
constexpr bool kEvenCounts = kMeasuredWidth % (kFoldsInRegisters ? kStepWidth : kRoundWidth) == 0;

// Welford's running moments. Torch has one kernel for rows of whole quads and another for the rest.
struct Moments {
  static constexpr int kFields = 3;
  static constexpr bool kQuads = kLaneVector == 4;
  float mean, squares, count;

  void push(float value) {
    const float delta = __fsub_rn(value, mean);
    count += 1.f;
    mean = kQuads ? fmaf(delta, 1.f / count, mean) : __fadd_rn(mean, delta / count);
    squares = fmaf(delta, __fsub_rn(value, mean), squares);
  }

  static Moments merge(Moments low, Moments high) {
    const float count = low.count + high.count;
    const float squares = low.squares + high.squares;
    if constexpr (kQuads) {
      if (count == 0.f) return {};
      const float delta = low.mean - high.mean, inverse = 1.f / count;
      const float low_share = low.count * inverse, high_share = high.count * inverse;
      const float weighted = fmaf(high_share, high.mean, low_share * low.mean);
      const float shifted = high.count == 0.f ? low.mean : fmaf(delta, low_share, high.mean);
      return {kMergesByDelta ? shifted : weighted, fmaf(delta * delta * high.count, low_share, squares), count};
    } else {
      if (high.count == 0.f) return low;
      const float delta = high.mean - low.mean, high_share = high.count / count;
      return {fmaf(delta, high_share, low.mean), fmaf(delta * delta * low.count, high_share, squares), count};
    }
  }

  template <class Function>
  Moments map(Function function) const {
    return {function(0, mean), function(1, squares), kEvenCounts ? count : function(2, count)};
  }
};

// Pushes each lane's columns into a State, in order, and folds the lanes.
template <class State, class Values, class Push>
State reduce_row(const Row& row, Values values, Push push) {
  static_assert(kStepWidth <= kRoundWidth && kVector >= kLaneVector);
  State lanes[kSets][kLanesPerVector] = {};
  for_each_vector<kMeasuredWidth>(row, [&](Place at) {
    const Floats vector = values(at).floats();
#pragma unroll
    for (int i = 0; i < kVector; ++i) push(lanes[at.step % kSets][i / kLaneVector], vector.at[i]);
  });
  return fold_lanes<State>([&](int set, int lane) { return lanes[set][lane]; });
}

struct Spread {
  float mean, variance;
};

template <class Values>
Spread row_spread(const Row& row, Values values) {
  const Moments all = reduce_row<Moments>(row, values, [](Moments& moments, float value) { moments.push(value); });
  return {all.mean, all.squares / kMeasuredWidth};
}

template <class Values>
float mean_square(const Row& row, Values values) {
  if constexpr (Moments::kQuads) {
    const auto push = [](Total& total, float value) { total.value = fmaf(value, value, total.value); };
    return reduce_row<Total>(row, values, push).value / kMeasuredWidth;
  } else {
    const Spread spread = row_spread(row, values);
    return fmaf(spread.mean, spread.mean, spread.variance);
  }
}

inline float inverse_root(float variance, float eps) { return rsqrtf(__fadd_rn(variance, eps)); }
