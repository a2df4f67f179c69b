// How threads share a row: kThreads of them walk along it together, kVector columns each at every step.
#pragma once

#include "spans.cuh"

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kStepWidth = kThreads * kVector;

template <int Width>
constexpr int kSteps = (Width + kStepWidth - 1) / kStepWidth;

// Calls visit(place) for this thread's vectors among Width columns.
template <int Width, class Visit>
void for_each_vector(const Row& row, Visit visit) {
  constexpr int kWholeSteps = Width / kStepWidth;
  constexpr int kUnroll = kResident ? kSteps<Width> : 4;
  const int first = row.thread * kVector;
#pragma unroll kUnroll
  for (int step = 0; step < kWholeSteps; ++step) visit(Place{step, step * kStepWidth + first});
  if constexpr (Width % kStepWidth != 0) {
    if (first < Width % kStepWidth) visit(Place{kWholeSteps, kWholeSteps * kStepWidth + first});
  }
}

// A thread's share of a value, in registers.
template <class Held, int Width>
struct Tile {
  Held steps[kSteps<Width>];

  Held operator[](Place at) const { return steps[at.step]; }

  // The same, for another reading once `awaited` is known. Left to itself the compiler keeps the floats of the first
  // reading, in twice the registers, so for long rows the words pass through a zero that it cannot see.
  Held after(float awaited, Place at) const {
    if constexpr (Held::kPerWord == 1 || Width <= 32 * kThreads) return steps[at.step];
    const unsigned zero = __float_as_uint(awaited) & blockIdx.z;
    return Held::of_words([&](int word) { return steps[at.step].words.at[word] ^ zero; });
  }
};

// Computes all of a thread's share at once, which puts its loads in flight together.
template <int Width, class Compute>
auto hold(const Row& row, Compute compute) {
  Tile<decltype(compute(Place{})), Width> tile = {};
  for_each_vector<Width>(row, [&](Place at) { tile.steps[at.step] = compute(at); });
  return tile;
}

// Several spans that are stored in one loop, or a vector for each of them.
template <class First, class Rest>
struct Several {
  First first;
  Rest rest;

  template <class Vectors>
  void store(Place at, const Vectors& vectors) const {
    first.store(at, vectors.first);
    rest.store(at, vectors.rest);
  }
};

template <class First, class... Rest>
auto several(First first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return Several<First, decltype(several(rest...))>{first, several(rest...)};
  }
}

// Stores compute(place) along the row, a few vectors at a time. The compiler moves no load of a weight past a store:
// so a batch's loads overlap, and those of later batches take no registers yet.
template <int Width, class Target, class Compute>
void store(const Row& row, Target target, Compute compute) {
  // The compiler would move the weights' early loads behind this branch: 32 x 128 then waits for memory twice.
  if (!kEarlyWeights && !row.exists) return;
  static_assert(kResident || !kEarlyWeights);
  if constexpr (kResident) {
    constexpr int kBatch = 16 / kVector;
    decltype(compute(Place{})) results[kSteps<Width>];
#pragma unroll
    for (int batch = 0; batch * kBatch < kSteps<Width>; ++batch) {
      for_each_vector<Width>(row, [&](Place at) {
        if (at.step / kBatch == batch) results[at.step] = compute(at);
      });
      for_each_vector<Width>(row, [&](Place at) {
        if (at.step / kBatch == batch && row.exists) target.store(at, results[at.step]);
      });
    }
  } else {
    for_each_vector<Width>(row, [&](Place at) { target.store(at, compute(at)); });
  }
}
