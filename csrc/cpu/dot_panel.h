// A panel of outputs as dot products: a vector's lanes are neighbouring columns, and so neighbouring sums.

// Whether merging can first join whole vectors, and then the lanes of the one that is left.
inline bool fits_dots(const Product& product) {
  const bool is_plain = !product.is_transposed && !product.head && !product.swaps_pairs && product.is_fused;
  if (!is_plain || product.chunk_end(0) < product.width || product.bias_place == kBiasFirst) return false;
  Index left = product.sums;
  for (const Merge* merge = product.merges; left > kLanes; left = merge++->distance) {
    if (merge->distance * merge->count != left) return false;
  }
  return left == kLanes;
}

// Moves lane `distance` to lane 0.
INLINE Floats shifted(Floats values, int distance) {
#if FASTNORM_LANES == 16
  return _mm512_permutexvar_ps((__m512i)(Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + distance),
                               values);
#else
  return _mm256_permutevar8x32_ps(values, (__m256i)(Ints{0, 1, 2, 3, 4, 5, 6, 7} + distance));
#endif
}

constexpr int kDotOutputs = 4, kDotRows = kLanes == 16 ? 6 : 3;

// `ahead` is where the weight will be read later.
template <class Type, int Rows>
INLINE void dot_block(const Product& product, const float* input, const char* weight, const char* ahead,
                      float* totals) {
  constexpr Index kSize = sizeof(typename Type::Element), kCount = Rows * kDotOutputs;
  const Index width = product.width, step = product.sums;
  Floats parts[kMostSums / kLanes][kCount];
  for (Index part = 0; part < step / kLanes; ++part) {
    Floats sums[kCount] = {};
    for (Index column = part * kLanes; column < width; column += step) {
      if (ahead) {
        EACH(line, kDotOutputs * kLanes * kSize / 64) __builtin_prefetch(ahead + 64 * line, 0, 2);
        ahead += kDotOutputs * kLanes * kSize;
      }
      EACH(output, kDotOutputs) {
        const Floats weights = load<Type>(weight, output * width + column);
        EACH(row, Rows) {
          Floats& sum = sums[row * kDotOutputs + output];
          sum = multiply_add(weights, vector_at(input + row * width + column), sum);
        }
      }
    }
    EACH(at, kCount) parts[part][at] = sums[at];
  }

  const Merge *merge = product.merges, *const end = merge + product.merge_count;
  for (Index left = step; left > kLanes; left = merge++->distance) {
    const Index apart = merge->distance / kLanes;
    for (Index first = apart; first < left / kLanes; first += apart) {
      for (Index part = 0; part < apart; ++part) EACH(at, kCount) parts[part][at] += parts[first + part][at];
    }
  }
  Floats sums[kCount];
  EACH(at, kCount) sums[at] = parts[0][at];
  for (; merge < end; ++merge) {
    if (merge->count == 2) {
      EACH(at, kCount) sums[at] += shifted(sums[at], merge->distance);
      continue;
    }
    EACH(at, kCount) {
      const Floats before = sums[at];
      for (Index next = 1; next < merge->count; ++next) sums[at] += shifted(before, next * merge->distance);
    }
  }
  EACH(at, kCount) totals[at / kDotOutputs * kPanel + at % kDotOutputs] = sums[at][0];
}

// `input` is [rows, width].
template <class Type>
NOT_INLINED void dot_panel(const Product& product, const float* input, const Panel& panel) {
  const Index block_bytes = kDotOutputs * product.width * sizeof(typename Type::Element);
  const char* weight = panel.weight;
  for (Index output = 0; output < kPanel; output += kDotOutputs, weight += block_bytes) {
    for_row_blocks<kDotRows>(product.rows, [&](Index row, auto rows) INLINED {
      const char* ahead = row ? nullptr : weight + (block_bytes > 8192 ? block_bytes : 8192);
      float* totals = panel.totals + row * kPanel + output;
      dot_block<Type, decltype(rows)::value>(product, input + row * product.width, weight, ahead, totals);
    });
  }
  add_bias<Type>(product, panel, panel.totals);
}
