// Finishes a sum down columns as eager PyTorch does, from the running sums of its threads (docs/numerics.md).
//
// Eager spreads the rows over blocks of four threads with four running sums each: row r joins chain
// r % (16 * blocks). A thread adds up its sums, a block folds its threads, and then four threads take the
// blocks in turn and are folded. The input is one row for each chain.

// Packed by backends/cuda/column_sums.py.
struct Arguments {
  const float4* chains;
  float4* sums;
  int chain_count, pitch;  // a row has `pitch` quads
};

constexpr int kQuads = 8;     // of columns, for each of our blocks
constexpr int kWorkers = 64;  // threads for each quad
constexpr int kEagerThreads = 4, kEagerSums = 4;

inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

template <class ValueOf>
float4 fold_four(ValueOf value_of) {
  return (value_of(0) + value_of(2)) + (value_of(1) + value_of(3));
}

extern "C" __global__ void __launch_bounds__(kQuads* kWorkers) column_sums(const Arguments arguments) {
  __shared__ float4 shared[kWorkers][kQuads];
  const int blocks = arguments.chain_count / (kEagerThreads * kEagerSums), worker = threadIdx.y;
  const long long pitch = arguments.pitch;
  const int quad = min(blockIdx.x * kQuads + threadIdx.x, arguments.pitch - 1);
  const float4* chains = arguments.chains + quad;

  float4 running = {};
  for (int first = 0; first < blocks; first += kWorkers) {
    if (const int block = first + worker; block < blocks) {
      shared[worker][threadIdx.x] = fold_four([&](int thread) {
        const auto sum = [&](int index) { return chains[((index * blocks + block) * kEagerThreads + thread) * pitch]; };
        return sum(0) + sum(1) + sum(2) + sum(3);
      });
    }
    __syncthreads();
    for (int taken = worker; worker < kEagerThreads && taken < min(kWorkers, blocks - first); taken += kEagerThreads) {
      running = running + shared[taken][threadIdx.x];
    }
    __syncthreads();
  }
  shared[worker][threadIdx.x] = running;
  __syncthreads();
  if (worker == 0) {
    arguments.sums[quad] = fold_four([&](int thread) { return shared[thread][threadIdx.x]; });
  }
}
