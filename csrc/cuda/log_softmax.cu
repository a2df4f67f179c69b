// One column of each row's log_softmax, and its gradient, with the bits of torch's kernel for wide rows
// (docs/numerics.md). A block takes a row.
//
// The including file names two formats: `Logits`, in which the rows are stored, and `Softmax`, to which eager would
// first cast them, and in which it would store the log-probabilities.

#include "vectors.cuh"

// The bits of one column.
template <int Bytes>
struct Bits {
  using Type = unsigned;
};
template <>
struct Bits<2> {
  using Type = unsigned short;
};
using Column = Bits<Logits::kBytes>::Type;

struct alignas(8) Statistics {
  float largest, log_sum;
};

// Packed by backends/cuda/log_softmax.py. A row lies as far from a 16-byte boundary, in columns, as it would in eager.
struct Arguments {
  const Column* logits;
  const long long* targets;
  Statistics* statistics;
  float* picked;  // forward, each row's result; backward, the gradient of that
  // Without gaps. Forward, a copy of the logits, or null; backward, their gradient, which may be their very memory.
  Column* written;
  long long outer_stride, inner_stride;
  int inner_rows, width;
};

constexpr int kThreads = 1024, kWarp = 32;
constexpr int kEagerRun = 16 / Softmax::kBytes;  // neighbouring columns that one of eager's threads adds in a turn
constexpr int kWidestRun = 16 / Logits::kBytes;
constexpr float kLowest = -3.402823466e38f;

template <int Count>
Vector<Logits, Count> load(const Column* first) {
  return *reinterpret_cast<const Vector<Logits, Count>*>(first);
}

inline float load_one(const Column* column) { return Logits::decode(*column, 0); }

inline const Column* this_row(const Arguments& arguments) {
  const int outer = blockIdx.x / arguments.inner_rows, inner = blockIdx.x % arguments.inner_rows;
  const long long offset = outer * arguments.outer_stride + inner * arguments.inner_stride;
  return arguments.logits + offset;
}

inline Column* written_row(const Arguments& arguments) {
  return arguments.written ? arguments.written + static_cast<long long>(blockIdx.x) * arguments.width : nullptr;
}

// How many columns lie between the start of the aligned run that holds this column, and the column.
inline int place_in_run(const Column* column, int run) {
  return reinterpret_cast<unsigned long long>(column) / sizeof(Column) % run;
}

// A row as whole aligned runs, and the few loose columns before and after them.
struct Runs {
  int start, count, width;

  Runs(const Column* row, int width)
      : start((kWidestRun - place_in_run(row, kWidestRun)) % kWidestRun),
        count((width - start) / kWidestRun),
        width(width) {}

  // This thread's loose column. It has none if that is `width` or more.
  int loose() const { return threadIdx.x < start ? threadIdx.x : threadIdx.x + count * kWidestRun; }
};

// Each warp folds in halves, and then so do the warps' results. All threads get the answer.
template <class Combine>
float fold_block(float value, float (&of_warp)[kWarp], Combine combine) {
  const auto fold_warp = [&](float each) {
#pragma unroll
    for (int half = kWarp / 2; half; half /= 2) each = combine(each, __shfl_xor_sync(~0u, each, half));
    return each;
  };
  value = fold_warp(value);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return fold_warp(of_warp[threadIdx.x % kWarp]);
}

// Order does not matter here. Going backwards leaves the row's start in the cache, where the sum begins.
// It also fills the copy, if there is one: as a stream, so that this does not push the row out of the cache.
inline float thread_largest(const Column* __restrict__ row, int width, Column* __restrict__ copy) {
  const Runs runs(row, width);
  float largest = kLowest;
  if (const int column = runs.loose(); column < width) {
    largest = fmaxf(largest, load_one(row + column));
    if (copy) copy[column] = row[column];
  }
#pragma unroll 4
  for (int run = runs.count - 1 - static_cast<int>(threadIdx.x); run >= 0; run -= kThreads) {
    const int first = runs.start + run * kWidestRun;
    const auto values = load<kWidestRun>(row + first);
    const auto& words = values.words.at;
    if (copy) __stcs(reinterpret_cast<uint4*>(copy + first), {words[0], words[1], words[2], words[3]});
#pragma unroll
    for (int i = 0; i < kWidestRun; ++i) largest = fmaxf(largest, values[i]);
  }
  return largest;
}

// Eager's threads take one column each if the row starts inside a run; then a run each, for as many turns as all of
// them get one; then single columns again.
inline float thread_sum(const Column* row, int width, float largest) {
  const int thread = threadIdx.x;
  float sum = 0.f;
  const auto add = [&](float logit) { sum = sum + expf(logit - largest); };

  int done = 0;
  if (const int place = place_in_run(row, kEagerRun)) {
    if (thread >= place) add(load_one(row + thread - place));
    done = kThreads - place;
  }
  const int turns = (width - done) / (kThreads * kEagerRun);
#pragma unroll 4
  for (int turn = 0; turn < turns; ++turn) {
    const auto values = load<kEagerRun>(row + done + (turn * kThreads + thread) * kEagerRun);
#pragma unroll
    for (int i = 0; i < kEagerRun; ++i) add(values[i]);
  }
  done += turns * kThreads * kEagerRun;
  for (int column = done + thread; column < width; column += kThreads) add(load_one(row + column));
  return sum;
}

inline float log_probability(float logit, Statistics row) {
  return rounded<Softmax>(logit - row.largest - row.log_sum);
}

// A target outside the row picks 0. Torch's own operation, which comes next, ignores it or raises.
extern "C" __global__ void __launch_bounds__(kThreads, 2) pick(const Arguments arguments) {
  __shared__ float largest_of_warp[kWarp], sum_of_warp[kWarp];
  const Column* row = this_row(arguments);
  const int width = arguments.width;

  const float own_largest = thread_largest(row, width, written_row(arguments));
  const float largest = fold_block(own_largest, largest_of_warp, [](float a, float b) { return fmaxf(a, b); });
  const float sum = fold_block(thread_sum(row, width, largest), sum_of_warp, [](float a, float b) { return a + b; });
  if (threadIdx.x == 0) {
    const Statistics statistics{largest, logf(sum)};
    const long long target = arguments.targets[blockIdx.x];
    arguments.statistics[blockIdx.x] = statistics;
    arguments.picked[blockIdx.x] =
        0 <= target && target < width ? log_probability(load_one(row + target), statistics) : 0.f;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) pick_backward(const Arguments arguments) {
  const Column* row = this_row(arguments);
  const int width = arguments.width;
  Column* gradient = written_row(arguments);
  const Statistics statistics = arguments.statistics[blockIdx.x];
  const long long wide_target = arguments.targets[blockIdx.x];
  const int target = 0 <= wide_target && wide_target < width ? wide_target : -1;
  // Eager's incoming gradient is a row of +0 with this at the target. Its sum turns -0 into +0.
  const float at_target = arguments.picked[blockIdx.x], total = __fadd_rn(at_target, 0.f);
  const auto gradient_at = [&](int column, float logit) {
    return fmaf(-expf(log_probability(logit, statistics)), total, column == target ? at_target : 0.f);
  };

  const Runs runs(row, width);
  if (const int column = runs.loose(); column < width) {
    gradient[column] =
        Vector<Logits, 1>::of_values([&](int) { return gradient_at(column, load_one(row + column)); }).bits(0);
  }
  for (int run = threadIdx.x; run < runs.count; run += kThreads) {
    const int first = runs.start + run * kWidestRun;
    const auto values = load<kWidestRun>(row + first);
    using Run = Vector<Logits, kWidestRun>;
    *reinterpret_cast<Run*>(gradient + first) =
        Run::of_values([&](int i) { return gradient_at(first + i, values[i]); });
  }
}
