// A panel of outputs, tile by tile: a vector's lanes are neighbouring outputs, so it can follow any order.

constexpr int kTile = 32, kTileRows = kLanes == 16 ? 12 : 6;

using Tile = Floats[kTile][2];  // some columns of the panel's weights

// 16 bytes from each fourth row.
INLINE Floats gathered(const char* from, Index row_bytes) {
  const auto quad = [&](int index) INLINED { return _mm_loadu_ps((const float*)(from + 4 * index * row_bytes)); };
#if FASTNORM_LANES == 16
  const __m512 low = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(low, quad(2), 2), quad(3), 3);
#else
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1);
#endif
}

// Reads four 32-bit words from each of kLanes rows, and gives a vector for each word.
INLINE void transpose_words(const char* from, Index row_bytes, Floats (&words)[4]) {
#if FASTNORM_LANES == 16
#define SHUFFLE _mm512_shuffle_ps
#else
#define SHUFFLE _mm256_shuffle_ps
#endif
  Floats rows[4];
  EACH(row, 4) rows[row] = gathered(from + row * row_bytes, row_bytes);
  const Floats a = SHUFFLE(rows[0], rows[1], 0x44), b = SHUFFLE(rows[2], rows[3], 0x44);
  const Floats c = SHUFFLE(rows[0], rows[1], 0xee), d = SHUFFLE(rows[2], rows[3], 0xee);
  words[0] = SHUFFLE(a, b, 0x88), words[1] = SHUFFLE(a, b, 0xdd);
  words[2] = SHUFFLE(c, d, 0x88), words[3] = SHUFFLE(c, d, 0xdd);
#undef SHUFFLE
}

// `weight` is the panel's first. Meanwhile as much again is fetched from further on.
template <class Type>
INLINE void read_tile(const Product& product, const char* weight, Index first, Tile& tile) {
  constexpr Index kSize = sizeof(typename Type::Element);
  const Index swap = product.swaps_pairs, row_bytes = kSize * (product.is_transposed ? product.outputs : product.width);
  if (product.is_transposed) {
    for (Index column = 0; column < kTile; ++column) {
      const char* from = weight + (first + column) * row_bytes;
      EACH(line, (kPanel * kSize + 63) / 64) __builtin_prefetch(from + 512 + 64 * line, 0, 2);
      EACH(half, 2) tile[column ^ swap][half] = load<Type>(from, half * kLanes);
    }
    return;
  }
  const char* ahead = weight + kPanel * (row_bytes + first * kSize);
  EACH(half, 2) {
    for (Index column = 0; column < kTile; column += 16 / kSize, ahead += 16 * kLanes) {
      EACH(line, kLanes / 4) __builtin_prefetch(ahead + 64 * line, 0, 2);
      Floats words[4];
      transpose_words(weight + half * kLanes * row_bytes + (first + column) * kSize, row_bytes, words);
      EACH(at, 4) {
        const Bits word = (Bits)words[at];
        if constexpr (kSize == 4) {
          tile[column + (at ^ swap)][half] = words[at];
        } else if constexpr (std::is_same_v<Type, BFloat16>) {
          tile[column + 2 * at + swap][half] = (Floats)(word << 16);
          tile[column + 2 * at + 1 - swap][half] = (Floats)(word & 0xffff0000u);
        } else {
          tile[column + 2 * at + swap][half] = Type::decode(narrow(word & 0xffffu));
          tile[column + 2 * at + 1 - swap][half] = Type::decode(narrow(word >> 16));
        }
      }
    }
  }
}

// Adds some of a tile's columns to one sum of each row and output. `input` is [rows, kTile], `sums` [rows, kPanel].
template <bool IsFused>
NOT_INLINED void add_columns(const Tile& tile, const float* input, Index count, Index first, Index last, Index step,
                             float* sums) {
  for_row_blocks<kTileRows>(count, [&](Index start, auto rows) INLINED {
    constexpr int kCount = 2 * decltype(rows)::value;
    Floats held[kCount];
    EACH(at, kCount) held[at] = vector_at(sums + start * kPanel + at * kLanes);
    const float* values = input + start * kTile + first;
    for (const auto* weights = tile + first; weights < tile + last; weights += step, values += step) {
      EACH(at, kCount) {
        const Floats value = splat(values[at / 2 * kTile]), weight = (*weights)[at % 2];
        held[at] = IsFused ? multiply_add(value, weight, held[at]) : held[at] + value * weight;
      }
    }
    EACH(at, kCount) vector_at(sums + start * kPanel + at * kLanes) = held[at];
  });
}

// Merges a chunk's sums, and adds the result to the totals.
template <class Type>
INLINE void end_chunk(const Product& product, const Panel& panel, bool is_first) {
  const Index vectors = 2 * product.rows;
  Floats *const totals = &vector_at(panel.totals), *const sums = totals + vectors;
  for (const Merge* merge = product.merges; merge < product.merges + product.merge_count; ++merge) {
    const Index apart = merge->distance * vectors;
    for (Index at = 0; at + (merge->count - 1) * apart < product.sums * vectors; ++at) {
      for (Index next = 1; next < merge->count; ++next) sums[at] += sums[at + next * apart];
    }
  }
  for (Index at = 0; at < vectors; ++at) totals[at] = is_first ? sums[at] : totals[at] + sums[at];
  if (is_first && product.bias_place == kBiasAfterFirstChunk) add_bias<Type>(product, panel, panel.totals);
}

// `input` is [width / kTile, rows, kTile].
template <class Type>
NOT_INLINED void tile_panels(const Product& product, const float* input, const Panel* panels, const Panel* end) {
  const Index rows = product.rows, size = rows * kPanel, step = product.sums;
  const auto add = product.is_fused ? add_columns<true> : add_columns<false>;
  for (Index chunk = 0, start = 0; start < product.width; start = product.chunk_end(chunk++)) {
    for (Index first = start; first < product.chunk_end(chunk); first += kTile) {
      for (const Panel* panel = panels; panel < end; ++panel) {
        float* const sums = panel->totals + size;
        if (first == start) std::memset(sums, 0, step * size * sizeof(float));
        if (!first && product.bias_place == kBiasFirst && panel->bias) {
          for (Index at = 0; at < size; ++at) sums[at] = -0.0f;  // which leaves even a bias of -0 as it is
          add_bias<Type>(product, *panel, sums);
        }
        Tile tile;
        read_tile<Type>(product, panel->weight, first, tile);
        const Index head = first ? 0 : product.head;
        if (head) add(tile, input, rows, 0, head, 1, sums);
        for (Index sum = 0; sum < step; ++sum) {
          add(tile, input + first * rows, rows, head + sum, kTile, step, sums + sum * size);
        }
      }
    }
    for (const Panel* panel = panels; panel < end; ++panel) end_chunk<Type>(product, *panel, !chunk);
  }
  for (const Panel* panel = panels; panel < end && product.bias_place == kBiasLast; ++panel) {
    add_bias<Type>(product, *panel, panel->totals);
  }
}
