// Finishes a sum down columns as eager PyTorch does, from the running sums of its threads (docs/numerics.md).
//
// Eager spreads the rows over blocks of four threads with four running sums each: row r joins chain
// r % (16 * blocks). A thread adds up its sums, a block folds its threads, and then four threads take the
// blocks in turn and are folded. The input is one row for each place of chains.cuh.
//
// Each of our blocks takes kQuads quads of columns, with kWorkers threads for each quad.
#include "overlap.cuh"

// Packed by backends/cuda/column_sums.py.
struct Arguments {
  const float4* places;
  float* sums;
  int blocks;  // eager's
  int parts;   // of each block's sum: its 16 chains, its 4 threads, or 1, in its first thread's place
  int pitch;   // of a row, in quads
};

constexpr int kEagerThreads = 4, kColumns = 4 * kQuads;

inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

template <class ValueOf>
auto fold_four(ValueOf value_of) {
  return (value_of(0) + value_of(2)) + (value_of(1) + value_of(3));
}

inline float4 sum_of_block(const Arguments& arguments, int block, int quad) {
  if (block >= arguments.blocks) return {};
  const auto sum = [&](int thread, int index) {
    const long long place = (index * arguments.blocks + block) * kEagerThreads + thread;
    return arguments.places[place * arguments.pitch + quad];
  };
  if (arguments.parts == 1) return sum(0, 0);
  if (arguments.parts == kEagerThreads) return fold_four([&](int thread) { return sum(thread, 0); });
  return fold_four([&](int thread) { return sum(thread, 0) + sum(thread, 1) + sum(thread, 2) + sum(thread, 3); });
}

extern "C" __global__ void __launch_bounds__(kQuads* kWorkers) column_sums(const Arguments arguments) {
  __shared__ union {
    float4 quads[kWorkers][kQuads];
    float columns[kWorkers][kColumns];
  } shared;
  const int worker = threadIdx.y, quad = min(blockIdx.x * kQuads + threadIdx.x, arguments.pitch - 1);
  // For the blocks' turns, our first threads play one of eager's four each, for one column.
  const int flat = worker * kQuads + threadIdx.x, thread = flat / kColumns, column = flat % kColumns;
  wait_for_previous_kernel();

  float running = 0.f;  // never -0, so the zeros past the last block change nothing
  float4 sum = sum_of_block(arguments, worker, quad);
  for (int first = 0; first < arguments.blocks; first += kWorkers) {
    __syncthreads();
    shared.quads[worker][threadIdx.x] = sum;
    __syncthreads();
    sum = sum_of_block(arguments, first + kWorkers + worker, quad);  // on its way while these are added
    if (thread >= kEagerThreads) continue;
#pragma unroll 16
    for (int taken = 0; taken < kWorkers; taken += kEagerThreads) running += shared.columns[taken + thread][column];
  }
  __syncthreads();
  if (thread < kEagerThreads) shared.columns[thread][column] = running;
  __syncthreads();
  if (const int at = blockIdx.x * kColumns + column; thread == 0 && at < 4 * arguments.pitch) {
    arguments.sums[at] = fold_four([&](int each) { return shared.columns[each][column]; });
  }
}
