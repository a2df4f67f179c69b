// A kernel's arguments, and which row of them a thread works on.
#pragma once

#include "overlap.cuh"

// One of a job's levels: a digit of the row number. Dividing by its size is a multiplication and a shift.
struct Level {
  unsigned size, multiplier, shift;

  unsigned divide(unsigned number) const { return (__umulhi(number, multiplier) + number) >> shift; }
};

// `Job` in backends/interface.py, as backends/cuda/arguments.py packs it. Strides are in bytes.
// `Index` has 32 bits where they are enough for every stride and for the number of threads.
struct Job {
  char* data[kSlots];  // null for a statistic that nobody asked for
  Index row_strides[kLevels][kSlots];
  Index column_strides[kReadsColumnStrides ? kSlots : 1];
  unsigned rows, blocks;
  float mean_factor;
  float constants[kConstants ? kConstants : 1];
  Level levels[kLevels];    // the last varies fastest
  unsigned chains, places;  // of a column sum (chains.cuh)
};

// The blocks of the second job follow those of the first.
struct Arguments {
  Job jobs[kJobs];
};

// kThreads threads share a row. If they have nothing to tell each other (kFlat), that can be any number, and a block
// is any run of kBlockThreads threads. Otherwise a block is kThreads x kRowsPerBlock.
inline int row_in_block() { return kRowsPerBlock == 1 ? 0 : threadIdx.y; }

class Row {
 public:
  const Job& job;
  unsigned block;   // within the job
  unsigned number;  // within the job
  int thread;       // among those that share the row
  // Threads past the last row must still take part in shuffles and barriers: they redo that row and store nothing.
  bool exists;

  explicit Row(const Arguments& arguments, unsigned skipped_rows = 0)
      : job(arguments.jobs[is_second(arguments)]),
        block(blockIdx.x - (is_second(arguments) ? arguments.jobs[0].blocks : 0)) {
    const Index flat = static_cast<Index>(block) * kBlockThreads + threadIdx.x;
    const unsigned wanted = skipped_rows + (kFlat ? flat / kThreads : block * kRowsPerBlock + row_in_block());
    thread = kFlat ? flat % kThreads : threadIdx.x;
    exists = (!kFlat && kRowsPerBlock == 1) || wanted < job.rows;
    number = exists || kFlat ? wanted : job.rows - 1;

    digits_[kLevels - 1] = number;
#pragma unroll
    for (int level = kLevels - 1; level > 0; --level) {
      digits_[level - 1] = job.levels[level].divide(digits_[level]);
      digits_[level] -= digits_[level - 1] * job.levels[level].size;
    }
  }

  float constant(int index) const { return job.constants[index]; }

  // Whether this is the one thread that stores the row's single values.
  bool leads() const { return exists && thread == 0; }

  char* start(int slot) const {
    char* address = job.data[slot];
    if (kSharedSlots >> slot & 1) return address;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      address += static_cast<unsigned long long>(digits_[level]) * job.row_strides[level][slot];
    }
    return address;
  }

  // Hands a statistic to the self-check.
  void report(int slot, float value) const {
    if (leads() && job.data[slot]) *reinterpret_cast<float*>(start(slot)) = value;
  }

  // Has the L2 cache fetch this row, so that memory is busy while an earlier one is worked on.
  template <unsigned Bytes>
  void prefetch(int slot) const {
#if __CUDA_ARCH__ >= 900
    static_assert(Bytes % 16 == 0);
    if (!leads() || number >= job.rows) return;
    const auto address = __cvta_generic_to_global(start(slot));
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "n"(Bytes) : "memory");
#endif
  }

 private:
  static bool is_second(const Arguments& arguments) { return kJobs == 2 && blockIdx.x >= arguments.jobs[0].blocks; }

  unsigned digits_[kLevels];
};
