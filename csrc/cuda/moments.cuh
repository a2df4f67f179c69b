// A row's mean and variance as torch's own LayerNorm and RMSNorm kernels find them (docs/numerics.md).
// Each fmaf below is one that nvcc forms in those kernels.
#pragma once

#include "fold.cuh"

// Counts that are the same in every thread are compile-time constants, and so are their reciprocals.
constexpr bool kEvenCounts = kWidth % (kFoldsInRegisters ? kStepWidth : kRoundWidth) == 0;

// Welford's running moments. Torch has one kernel for rows of whole quads and another for the rest.
struct Moments {
  static constexpr int kFields = 3;
  static constexpr bool kQuads = kLaneVector == 4;
  float mean, squares, count;

  void push(float value) {
    const float delta = value - mean;
    count += 1.f;
    mean = kQuads ? fmaf(delta, 1.f / count, mean) : mean + delta / count;
    squares = fmaf(delta, value - mean, squares);
  }

  static Moments merge(Moments low, Moments high) {
    const float count = low.count + high.count;
    const float squares = low.squares + high.squares;
    if constexpr (kQuads) {
      if (count == 0.f) return {};
      const float delta = low.mean - high.mean, inverse = 1.f / count;
      const float low_share = low.count * inverse, high_share = high.count * inverse;
      return {fmaf(high_share, high.mean, low_share * low.mean), fmaf(delta * delta * high.count, low_share, squares),
              count};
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
State reduce_row(Values values, Push push) {
  static_assert(kStepWidth <= kRoundWidth && kVector >= kLaneVector);
  State lanes[kSets][kLanesPerVector] = {};
  for_each_vector([&](int step, int column) {
    const Floats vector = values(step, column);
#pragma unroll
    for (int i = 0; i < kVector; ++i) push(lanes[step % kSets][i / kLaneVector], vector.at[i]);
  });
  return fold_lanes<State>([&](int set, int lane) { return lanes[set][lane]; });
}

struct Statistics {
  float mean, variance;
};

template <class Values>
Statistics row_statistics(Values values) {
  if constexpr (kKind == Kind::torch_rms && Moments::kQuads) {
    const auto push = [](Total& total, float value) { total.value = fmaf(value, value, total.value); };
    return {0.f, reduce_row<Total>(values, push).value / kWidth};
  } else {
    const Moments all = reduce_row<Moments>(values, [](Moments& moments, float value) { moments.push(value); });
    const float variance = all.squares / kWidth;
    if constexpr (kKind == Kind::torch_rms) return {0.f, fmaf(all.mean, all.mean, variance)};
    return {all.mean, variance};
  }
}
