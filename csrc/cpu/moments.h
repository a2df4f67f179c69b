// The mean and variance of rows as torch's CPU LayerNorm finds them (docs/numerics.md).
// Every step waits for the one before, so Rows rows go through side by side.

template <int Rows>
struct Moments {
  Index count;
  Floats mean[Rows], squares[Rows];

  // Field by field: the compiler clears or copies the whole struct with a string instruction, which is slow to start.
  INLINE void clear() {
    count = 0;
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) mean[row] = squares[row] = Floats{};
  }

  INLINE void absorb(const Moments& other) {
    const Index total = count + other.count;
    const float share = total ? static_cast<float>(other.count) / static_cast<float>(total) : 0.f;
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const Floats delta = other.mean[row] - mean[row], shift = share * delta;
      mean[row] += shift;
      squares[row] = multiply_add(delta * static_cast<float>(count), shift, squares[row] + other.squares[row]);
    }
    count = total;
  }
};

constexpr int kChunk = 16, kMostDepth = 16;

// Welford's update over `count` vectors that lie `stride` columns apart.
template <int Rows>
INLINE Moments<Rows> chunk_moments(const float* const* rows, Index column, Index count, Index stride) {
  static constexpr float kShares[kChunk] = {1.f,      1.f / 2,  1.f / 3,  1.f / 4,  1.f / 5,  1.f / 6,
                                            1.f / 7,  1.f / 8,  1.f / 9,  1.f / 10, 1.f / 11, 1.f / 12,
                                            1.f / 13, 1.f / 14, 1.f / 15, 1.f / 16};
  Moments<Rows> chunk;
  chunk.clear();
  chunk.count = count;
  for (Index step = 0; step < count; ++step, column += stride) {
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const Floats values = at(rows[row], column), delta = values - chunk.mean[row];
      chunk.mean[row] = multiply_add(splat(kShares[step]), delta, chunk.mean[row]);
      chunk.squares[row] = multiply_add(delta, values - chunk.mean[row], chunk.squares[row]);
    }
  }
  return chunk;
}

// Chunks merge pairwise, like the digits of a binary counter, and end up in levels[0]. One of torch's loads of a
// half-precision row is two of our vectors (`parts`), which it keeps apart within a chunk.
template <int Rows>
INLINE void merge_chunks(const float* const* rows, Index loads, int parts, Moments<Rows>* levels) {
  const Index chunks = (loads + kChunk - 1) / kChunk;
  int depth = 1;
  while ((Index{1} << depth) < chunks) ++depth;

  for (int level = 0; level < depth; ++level) levels[level].clear();
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Index first = chunk * kChunk, count = loads - first < kChunk ? loads - first : kChunk;
    for (int part = 0; part < parts; ++part) {
      levels[0].absorb(chunk_moments<Rows>(rows, (first * parts + part) * kLanes, count, parts * kLanes));
    }
    for (int level = 1; level < depth && (chunk + 1) % (Index{1} << level) == 0; ++level) {
      levels[level].absorb(levels[level - 1]);
      levels[level - 1].clear();
    }
  }
  for (int level = 1; level < depth; ++level) levels[0].absorb(levels[level]);
}

// `format` is the one in which torch's kernel gets the rows.
template <int Rows>
INLINE void row_moments(const float* const* rows, Index width, Format format, float* means, float* variances) {
  const int parts = format == Format::float32 ? 1 : 2;
  const bool tail_is_fused = format == Format::float16;  // as GCC happens to compile torch
  const Index loads = width / (parts * kLanes);
  Moments<Rows> levels[kMostDepth];
  merge_chunks<Rows>(rows, loads, parts, levels);
  const Moments<Rows>& lanes = levels[0];

  Index count = 0;
  float mean[Rows] = {}, squares[Rows] = {};
  for (Index column = loads * parts * kLanes; column < width; ++column) {
    ++count;
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const float delta = rows[row][column] - mean[row];
      mean[row] += delta / static_cast<float>(count);
      const float left = rows[row][column] - mean[row];
      squares[row] = tail_is_fused ? multiply_add(delta, left, squares[row]) : squares[row] + delta * left;
    }
  }
  for (int lane = 0; lane < kLanes; ++lane, count += lanes.count) {
    const float share = static_cast<float>(lanes.count) / static_cast<float>(count + lanes.count);
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) {
      const float delta = lanes.mean[row][lane] - mean[row];
      mean[row] = multiply_add(share, delta, mean[row]);
      squares[row] += multiply_add(delta * delta * share, static_cast<float>(count), lanes.squares[row][lane]);
    }
  }
  for (int row = 0; row < Rows; ++row) {
    means[row] = mean[row];
    variances[row] = squares[row] / static_cast<float>(width);
  }
}
