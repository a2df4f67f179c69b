// The tree in which eager PyTorch merges its threads' partial results, replayed on our own threads.
//
// Eager shares a row among kGroups groups of kLanes lanes. It merges the upper half of each group onto the
// lower half until one lane is left, and then the groups likewise. A lane reads kLaneVector neighbouring
// columns at a time, so one of our vectors feeds kLanesPerVector lanes, and a thread plays kSets such runs.
//
// A State has `static merge(low, high)`, and `map(f)`, which puts f(field, value) in place of each field that
// differs between threads.
#pragma once

#include "tile.cuh"

constexpr int kAllLanes = kLanes * kGroups;
constexpr int kRoundWidth = kAllLanes * kLaneVector;  // columns that the lanes read in one turn each
constexpr int kLanesPerVector = kVector > kLaneVector ? kVector / kLaneVector : 1;
constexpr int kSets = kRoundWidth > kStepWidth ? kRoundWidth / kStepWidth : 1;
constexpr bool kFoldsInRegisters = kThreads <= kWarp && kThreads * kLanesPerVector <= kLanes;

// Folds state_at(0), ..., state_at(Count - 1).
template <int Count, int Stride = 1, class StateAt>
auto fold_halves(StateAt state_at, int first = 0) {
  if constexpr (Stride == Count) {
    return state_at(first);
  } else {
    using State = decltype(state_at(0));
    const State low = fold_halves<Count, 2 * Stride>(state_at, first);
    return State::merge(low, fold_halves<Count, 2 * Stride>(state_at, first + Stride));
  }
}

// Folds the states of Threads neighbouring threads into the first of them.
template <int Threads, class State>
State fold_threads(State state) {
#pragma unroll
  for (int offset = Threads / 2; offset > 0; offset /= 2) {
    const auto from_above = [&](int, float value) { return __shfl_down_sync(kWholeWarp, value, offset, Threads); };
    state = State::merge(state, state.map(from_above));
  }
  return state;
}

template <int Threads, class State>
State broadcast(State state) {
  return state.map([](int, float value) { return __shfl_sync(kWholeWarp, value, 0, Threads); });
}

// For rows that span warps. each_lane(publish) calls publish(lane, state) for this thread's lanes. Every warp
// then folds them all, which is cheaper than a second barrier.
template <class State, class EachLane>
State fold_through_shared(State like, EachLane each_lane) {
  static_assert(kThreads % kWarp == 0 && kAllLanes % kWarp == 0);
  constexpr int kGroupPitch = kLanes + kWarp / kGroups;  // the padding spreads the reads below over the banks
  __shared__ float shared[kRowsPerBlock][State::kFields][kGroups * kGroupPitch];
  auto& fields = shared[row_in_block()];

  each_lane([&](unsigned lane, State state) {
    state.map(
        [&](int field, float value) { return fields[field][lane / kLanes * kGroupPitch + lane % kLanes] = value; });
  });
  __syncthreads();
  // With the group as the low digits of an index, the two folds are one.
  const State own = fold_halves<kAllLanes / kWarp>([&](int turn) {
    const unsigned index = turn * kWarp + threadIdx.x % kWarp;
    return like.map([&](int field, float) { return fields[field][index % kGroups * kGroupPitch + index / kGroups]; });
  });
  return broadcast<kWarp>(fold_threads<kWarp>(own));
}

// Folds a row whose lanes lie where its columns do. Every thread gets the result.
template <class State, class LaneState>
State fold_lanes(LaneState state_of /* (set, lane within the vector) */) {
  if constexpr (kFoldsInRegisters) {
    constexpr int kSetsPerGroup = kSets / kGroups;
    return broadcast<kThreads>(fold_halves<kGroups>([&](int group) {
      // Narrow LayerNorm rows leave whole groups without a column.
      if (group * kLanes * kLaneVector >= kMeasuredWidth) return State{};
      return fold_halves<kLanesPerVector>([&](int lane) {
        return fold_threads<kThreads>(
            fold_halves<kSetsPerGroup>([&](int set) { return state_of(group * kSetsPerGroup + set, lane); }));
      });
    }));
  } else {
    return fold_through_shared(state_of(0, 0), [&](auto publish) {
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
#pragma unroll
        for (int lane = 0; lane < kLanesPerVector; ++lane) {
          publish((set * kThreads + threadIdx.x) * kLanesPerVector + lane, state_of(set, lane));
        }
      }
    });
  }
}

struct Total {
  static constexpr int kFields = 1;
  float value;

  static Total merge(Total low, Total high) { return {__fadd_rn(low.value, high.value)}; }

  template <class Function>
  Total map(Function function) const {
    return {function(0, value)};
  }
};
