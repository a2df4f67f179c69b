// How threads share a row: kThreads of them walk along it together, kVector columns each at every step.
// A block is kThreads x kRowsPerBlock.
#pragma once

#include "vectors.cuh"

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kStepWidth = kThreads * kVector;
constexpr int kSteps = (kWidth + kStepWidth - 1) / kStepWidth;

// Lets the next kernel's launch overlap this one. No memory may be touched before this call.
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline int row_in_block() { return kRowsPerBlock == 1 ? 0 : threadIdx.y; }

inline Index first_row_of_block() { return static_cast<Index>(blockIdx.x) * kRowsPerBlock; }

// Threads past the last row must still take part in shuffles and barriers: they redo that row and store nothing.
struct Assignment {
  Index number;
  bool stores;

  Assignment(const Arguments& arguments, Index first_row) {
    const Index wanted = first_row + row_in_block();
    stores = kRowsPerBlock == 1 || wanted < arguments.rows;
    number = stores ? wanted : arguments.rows - 1;
  }

  bool reports() const { return stores && threadIdx.x == 0; }
};

// Calls visit(step, column) for this thread's vectors among the first Width columns.
template <int Width = kWidth, class Visit>
void for_each_vector(Visit visit) {
  constexpr int kWholeSteps = Width / kStepWidth;
  constexpr int kUnroll = kResident ? kSteps : 4;
  const int first = threadIdx.x * kVector;
#pragma unroll kUnroll
  for (int step = 0; step < kWholeSteps; ++step) visit(step, step * kStepWidth + first);
  if constexpr (Width % kStepWidth != 0) {
    if (first < Width % kStepWidth) visit(kWholeSteps, kWholeSteps * kStepWidth + first);
  }
}

// A thread's share of a row, as a function of (step, column). With Keep it is computed at once and held in
// registers, which puts all its loads in flight together. Without, it is computed at every use.
template <bool Keep, class Compute>
auto tile(Compute compute) {
  if constexpr (Keep) {
    struct {
      decltype(compute(0, 0)) at[kSteps];
    } kept = {};
    for_each_vector([&](int step, int column) { kept.at[step] = compute(step, column); });
    return [kept](int step, int) { return kept.at[step]; };
  } else {
    return compute;
  }
}

// Calls store(step, column, compute(step, column)) along the row, a few vectors at a time. The compiler moves no
// load of a weight past a store: so a batch's loads overlap, and those of later batches take no registers yet.
template <class Compute, class Store>
void for_each_result(Compute compute, Store store) {
  if constexpr (kResident) {
    constexpr int kBatch = 16 / kVector;
    decltype(compute(0, 0)) results[kSteps];
#pragma unroll
    for (int batch = 0; batch * kBatch < kSteps; ++batch) {
      for_each_vector([&](int step, int column) {
        if (step / kBatch == batch) results[step] = compute(step, column);
      });
      for_each_vector([&](int step, int column) {
        if (step / kBatch == batch) store(step, column, results[step]);
      });
    }
  } else {
    for_each_vector([&](int step, int column) { store(step, column, compute(step, column)); });
  }
}
