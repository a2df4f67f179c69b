// The mean and variance of rows as torch's CPU LayerNorm finds them (docs/numerics.md).
// Every step waits for the one before, so `Count` rows go through side by side.

template <int Count>
struct Moments {
  Index count;
  Floats mean[Count], squares[Count];

  // Field by field: the compiler clears or copies the whole struct with a string instruction, which is slow to start.
  INLINE void clear() {
    count = 0;
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) mean[row] = squares[row] = Floats{};
  }

  INLINE void absorb(const Moments& other) {
    const Index total = count + other.count;
    const float share = total ? static_cast<float>(other.count) / static_cast<float>(total) : 0.f;
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) {
      const Floats delta = other.mean[row] - mean[row], shift = share * delta;
      mean[row] += shift;
      squares[row] = multiply_add(delta * static_cast<float>(count), shift, squares[row] + other.squares[row]);
    }
    count = total;
  }
};

constexpr int kChunk = 16, kMostDepth = 16;

// Welford's update over `count` vectors that lie `stride` columns apart.
template <class Type, int Count>
INLINE Moments<Count> chunk_moments(const char* const* rows, Index column, Index count, Index stride) {
  static constexpr float kShares[kChunk] = {1.f,      1.f / 2,  1.f / 3,  1.f / 4,  1.f / 5,  1.f / 6,
                                            1.f / 7,  1.f / 8,  1.f / 9,  1.f / 10, 1.f / 11, 1.f / 12,
                                            1.f / 13, 1.f / 14, 1.f / 15, 1.f / 16};
  Moments<Count> chunk;
  chunk.clear();
  chunk.count = count;
  for (Index step = 0; step < count; ++step, column += stride) {
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) {
      const Floats values = load<Type>(rows[row], column), delta = values - chunk.mean[row];
      chunk.mean[row] = multiply_add(splat(kShares[step]), delta, chunk.mean[row]);
      chunk.squares[row] = multiply_add(delta, values - chunk.mean[row], chunk.squares[row]);
    }
  }
  return chunk;
}

// Chunks merge pairwise, like the digits of a binary counter, and end up in levels[0]. One of torch's loads of a
// half-precision row is two of our vectors (`parts`), which it keeps apart within a chunk.
template <class Type, int Count>
INLINE void merge_chunks(const char* const* rows, Index loads, int parts, Moments<Count>* levels) {
  const Index chunks = (loads + kChunk - 1) / kChunk;
  int depth = 1;
  while ((Index{1} << depth) < chunks) ++depth;

  for (int level = 0; level < depth; ++level) levels[level].clear();
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Index first = chunk * kChunk, count = loads - first < kChunk ? loads - first : kChunk;
    for (int part = 0; part < parts; ++part) {
      levels[0].absorb(chunk_moments<Type, Count>(rows, (first * parts + part) * kLanes, count, parts * kLanes));
    }
    for (int level = 1; level < depth && (chunk + 1) % (Index{1} << level) == 0; ++level) {
      levels[level].absorb(levels[level - 1]);
      levels[level - 1].clear();
    }
  }
  for (int level = 1; level < depth; ++level) levels[0].absorb(levels[level]);
}

template <class Type, int Count>
INLINE void row_moments(const char* const* rows, Index width, float* means, float* variances) {
  constexpr int parts = 4 / sizeof(typename Type::Element);
  constexpr bool tail_is_fused = std::is_same_v<Type, Float16>;  // as GCC happens to compile torch
  const Index loads = width / (parts * kLanes);
  Moments<Count> levels[kMostDepth];
  merge_chunks<Type, Count>(rows, loads, parts, levels);
  const Moments<Count>& lanes = levels[0];

  Index count = 0;
  float mean[Count] = {}, squares[Count] = {};
  for (Index column = loads * parts * kLanes; column < width; ++column) {
    ++count;
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) {
      const float value = load_one<Type>(rows[row], column), delta = value - mean[row];
      mean[row] += delta / static_cast<float>(count);
      const float left = value - mean[row];
      squares[row] = tail_is_fused ? multiply_add(delta, left, squares[row]) : squares[row] + delta * left;
    }
  }
  for (int lane = 0; lane < kLanes; ++lane, count += lanes.count) {
    const float share = static_cast<float>(lanes.count) / static_cast<float>(count + lanes.count);
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) {
      const float delta = lanes.mean[row][lane] - mean[row];
      mean[row] = multiply_add(share, delta, mean[row]);
      squares[row] += multiply_add(delta * delta * share, static_cast<float>(count), lanes.squares[row][lane]);
    }
  }
  for (int row = 0; row < Count; ++row) {
    means[row] = mean[row];
    variances[row] = squares[row] / static_cast<float>(width);
  }
}

// Gives two columns: the mean, and 1 / sqrt(variance + eps).
template <class Type>
struct LayerMoments {
  static constexpr Text kText = Text("moments:float32(") + Type::kText + ",single)";

  static void run(const Instruction& instruction, char* const* bases, Index rows) {
    Index row = 0;
    for (; row + 4 <= rows; row += 4) side_by_side<4>(instruction, bases, row);
    for (; row < rows; ++row) side_by_side<1>(instruction, bases, row);
  }

  template <int Count>
  static INLINE void side_by_side(const Instruction& instruction, char* const* bases, Index first) {
    const char* rows[Count];
    float means[Count], variances[Count];
    for (int row = 0; row < Count; ++row) rows[row] = row_of(instruction.inputs[0], bases, first + row);
    row_moments<Type, Count>(rows, instruction.width, means, variances);
    for (int row = 0; row < Count; ++row) {
      const float eps = *reinterpret_cast<const float*>(row_of(instruction.inputs[1], bases, first + row));
      char* result = row_of(instruction.result, bases, first + row);
      *reinterpret_cast<float*>(result) = means[row];
      *reinterpret_cast<float*>(result + instruction.result.stride) = 1.f / __builtin_sqrtf(variances[row] + eps);
    }
  }
};
