// The first half of a sum down the columns, in eager's order. column_sums.cu is the second.
//
// Eager adds row r to running sum r % chains, and each of its threads then adds up four such sums. The grid has a
// place for each chain, or for each of those threads: place p then works through chains p, p + places, and so on.
#pragma once

#include "operations.cuh"
#include "row_sum.cuh"

template <int Width>
class Chain {
 public:
  // Calls visit(row, next) for this place's rows. The slot gets one row of sums for each place.
  template <class Visit>
  void run(const Arguments& arguments, int slot, Visit visit) {
    const Job& job = arguments.jobs[0];
    const unsigned first = blockIdx.x * kRowsPerBlock, place = first + row_in_block();
    const bool has_place = kRowsPerBlock == 1 || place < job.places;
    const auto row_after = [&](unsigned skipped) { return Row(arguments, has_place ? skipped : job.rows); };
    const auto sums_of = [&](unsigned long long each) {
      return Span<float32>(job.data[slot] + each * Width * sizeof(float));
    };

    for (unsigned turn = 0; turn < job.chains; turn += job.places) {
      const unsigned next_turn = turn + job.places < job.chains ? turn + job.places : job.rows;
      for (unsigned skipped = turn; first + skipped < job.rows; skipped += job.chains) {
        const unsigned next = skipped + job.chains;
        visit(row_after(skipped), row_after(first + next < job.rows ? next : next_turn));
        if constexpr (!kFoldsInRegisters && !kStaged) __syncthreads();  // the next row's fold uses the same memory
      }
      if (has_place) finish(Row(arguments), sums_of(place), turn);
    }

    // Narrow rows have many places, and the four of an eager block are all here: the first takes their fold.
    if (kRowsPerBlock % 4 != 0 || job.places == job.chains) return;
    __syncthreads();
    if (!has_place || place % 4 != 0) return;
    for_each_vector<Width>(Row(arguments), [&](Place at) {
      const auto of = [&](int thread) { return sums_of(place + thread).load(at); };
      sums_of(place).store(at, op::add<float32>(op::add<float32>(of(0), of(2)), op::add<float32>(of(1), of(3))));
    });
  }

  template <class Terms>
  void add(const Row& row, Terms terms) {
    if (row.exists) for_each_vector<Width>(row, [&](Place at) { running_[at.step] += terms(at).floats(); });
  }

 private:
  // The earlier chains' total waits in memory, since registers are short.
  void finish(const Row& row, Span<float32> sums, bool has_earlier) {
    if (has_earlier) add(row, [&](Place at) { return sums.load(at); });
    for_each_vector<Width>(row, [&](Place at) {
      sums.store(at, Vector<float32>::of_values([&](int i) { return running_[at.step].at[i]; }));
      running_[at.step] = {};
    });
  }

  Floats running_[kSteps<Width>] = {};
};
