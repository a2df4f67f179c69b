// The first half of a sum down the columns, in eager's order. column_sums.cu is the second.
//
// Eager adds row r to running sum r % chains. So the grid has a place for only that many rows, and the threads in
// each place work through one chain of rows.
#pragma once

#include "row_sum.cuh"

inline unsigned chain_count() { return gridDim.x * kRowsPerBlock; }

template <int Width>
class Chain {
 public:
  template <class Visit>
  static void for_each_row(const Arguments& arguments, Visit visit) {
    const unsigned first = blockIdx.x * kRowsPerBlock;
    for (unsigned skipped = 0; first + skipped < arguments.jobs[0].rows; skipped += chain_count()) {
      visit(Row(arguments, skipped));
      if constexpr (!kFoldsInRegisters && !kStaged) __syncthreads();  // the next row's fold uses the same memory
    }
  }

  template <class Terms>
  void add(const Row& row, Terms terms) {
    if (row.exists) for_each_vector<Width>(row, [&](Place at) { running_[at.step] += terms(at).floats(); });
  }

  // The slot has one row for each chain.
  void store(const Arguments& arguments, int slot) const {
    const unsigned long long chain = blockIdx.x * kRowsPerBlock + row_in_block();
    const Span<float32> sums(arguments.jobs[0].data[slot] + chain * Width * sizeof(float));
    for_each_vector<Width>(Row(arguments), [&](Place at) {
      sums.store(at, Vector<float32>::of_values([&](int i) { return running_[at.step].at[i]; }));
    });
  }

 private:
  Floats running_[kSteps<Width>] = {};
};
