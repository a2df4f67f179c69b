// A panel of outputs for a single row. That waits only for memory, which is fastest when read from start to end.

constexpr Index kBytesAhead = 3072;

// Whether it has one row, and `sums` sums that are merged by adding halves.
inline bool is_one_row_of(const Product& product, Index sums) {
  const bool is_plain = product.rows == 1 && !product.is_transposed && !product.swaps_pairs && product.sums == sums;
  if (!is_plain || product.chunk_end(0) < product.width || product.bias_place == kBiasFirst) return false;
  for (Index at = 0; at < product.merge_count; ++at) {
    if (product.merges[at].count != 2 || product.merges[at].distance != (sums /= 2)) return false;
  }
  return sums == 1;
}

// For 64 fused sums, which fill the registers with one output.
template <class Type>
NOT_INLINED void wide_row_panel(const Product& product, const float* input, const Panel& panel) {
  constexpr int kSize = sizeof(typename Type::Element), kVectors = kMostSums / kLanes;
  const char* weight = panel.weight;
  for (Index output = 0; output < kPanel; ++output) {
    Floats sums[kVectors] = {};
    for (const float* values = input; values < input + product.width; values += kMostSums) {
      EACH(line, kSize) __builtin_prefetch(weight + kBytesAhead + 64 * line);
      EACH(at, kVectors) {
        sums[at] = multiply_add(load<Type>(weight, at * kLanes), vector_at(values + at * kLanes), sums[at]);
      }
      weight += kMostSums * kSize;
    }
    EACH(level, __builtin_ctz(kVectors)) {
      EACH(at, kVectors / 2 >> level) sums[at] += sums[at + (kVectors / 2 >> level)];
    }
    EACH(level, __builtin_ctz(kLanes)) sums[0] += shifted(sums[0], kLanes / 2 >> level);
    panel.totals[output] = sums[0][0];
  }
  add_bias<Type>(product, panel, panel.totals);
}

// For four sums of rounded products in float32. Several outputs go side by side, since each add waits for the last.
NOT_INLINED inline void narrow_row_panel(const Product& product, const float* input, const Panel& panel) {
  constexpr int kOutputs = 4;
  const Index width = product.width;
  for (Index output = 0; output < kPanel; output += kOutputs) {
    const float* weight = reinterpret_cast<const float*>(panel.weight) + output * width;
    __m128 sums[kOutputs] = {};
    for (Index column = 0; column < product.head; ++column) {
      EACH(at, kOutputs) sums[at][0] += weight[at * width + column] * input[column];
    }
    for (Index column = product.head; column < width; column += 4) {
      __builtin_prefetch(weight + kOutputs * (width + column) + kBytesAhead / 8);
      EACH(at, kOutputs) sums[at] += _mm_loadu_ps(weight + at * width + column) * _mm_loadu_ps(input + column);
    }
    EACH(at, kOutputs) panel.totals[output + at] = (sums[at][0] + sums[at][2]) + (sums[at][1] + sums[at][3]);
  }
  add_bias<Float32>(product, panel, panel.totals);
}
