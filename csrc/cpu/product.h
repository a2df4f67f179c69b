// A few rows times a weight, summed in a given order. backends/cpu/orders.py explains the orders.
#pragma once

#include "instruction.h"

constexpr int kMostSums = 64, kMostMerges = 6;

enum BiasPlace : Index { kBiasLast, kBiasAfterFirstChunk, kBiasFirst };
enum FormatCode : Index { kFloat32, kBFloat16, kFloat16 };

// Each sum gains, in turn, the `count - 1` that follow it at steps of `distance`.
struct Merge {
  Index distance, count;
};

// backends/cpu/products.py packs it, as 64-bit integers, with the ends of its chunks after it.
struct Product {
  Index rows, outputs, width;  // the width is a multiple of 64, and there are at least 32 outputs
  FormatCode format;
  Index is_transposed;  // the weight is [width, outputs], as in `addmm`, and not [outputs, width]
  Index sums, head, is_fused, swaps_pairs;
  BiasPlace bias_place;
  Index merge_count;
  Merge merges[kMostMerges];

  Index chunk_end(Index chunk) const { return reinterpret_cast<const Index*>(this + 1)[chunk]; }
};

struct ProductOperands {
  const char *input, *weight, *bias;  // the bias may be null
  char* result;
};

constexpr Index kWidestPanel = 32;   // outputs that are computed together
constexpr Index kLargestGroup = 32;  // of panels

// A transposed weight is read faster in long stretches, so several panels go through it side by side.
inline Index group_size(const Product& product) {
  const Index fitting = 128 / (product.rows * product.sums);  // whose sums stay in the first-level cache
  return !product.is_transposed ? 1 : fitting < 4 ? 4 : fitting < kLargestGroup ? fitting : kLargestGroup;
}

// In floats: a panel's totals, and each of its sums.
inline Index panel_size(const Product& product) { return product.rows * (product.sums + 1) * kWidestPanel; }

// In floats: the input, and a group of panels.
inline Index scratch_size(const Product& product) {
  return product.rows * product.width + group_size(product) * panel_size(product);
}

// Computes the outputs from `first` to `last`. Gives up, with false, if a subnormal number comes into it.
using ProductLoop = bool(const Product&, const ProductOperands&, Index first, Index last, float* scratch);

namespace avx2 {
ProductLoop multiply;
}
namespace avx512 {
ProductLoop multiply;
}
