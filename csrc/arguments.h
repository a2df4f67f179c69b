// What a kernel is told at run time, on the GPU and the CPU. backends/layout.py packs these bytes.
// Whoever includes this defines kDense: whether every tensor is contiguous, so that no further stride is read.
#pragma once

using Index = long long;

// An absent operand has a null pointer. The order is that of FORWARD_SLOTS in backends/variant.py.
enum Slot {
  kInput,
  kResidual,
  kGate,
  kWeight,
  kBias,
  kRowScale,
  kOutput,
  kSum,
  kVariance,
  kMean,
  kRstd,
  kFoundScale,
  kSlots
};

// BACKWARD_SLOTS. It shares kInput, kWeight and kVariance.
enum BackwardSlot { kGrad = 1, kPartialSums = 4, kSlope, kInputGrad, kMeasuredGrad, kProducts = 9, kVarianceGrad };

constexpr int kMostLevels = 4;

struct Arguments {
  char* data[kSlots];
  Index rows;
  float eps;
  float scale;
  float mean_factor;  // what eager CUDA multiplies a row's sum by
  int levels;
  // A row number is a mixed-radix number of `levels` digits, innermost first. Strides are in bytes.
  Index row_strides[kDense ? 1 : kMostLevels][kSlots];
  Index level_sizes[kDense ? 1 : kMostLevels];
  Index column_strides[kDense ? 1 : kSlots];
};

// Finds one row in each operand.
class Row {
 public:
  Row(const Arguments& arguments, Index number) : arguments_(arguments), digits_{number} {
    if (kDense || arguments.levels == 1) return;
    for (int level = 0; level + 1 < kMostLevels; ++level) {
      digits_[level + 1] = digits_[level] / arguments.level_sizes[level];
      digits_[level] -= digits_[level + 1] * arguments.level_sizes[level];
    }
  }

  bool has(int slot) const { return arguments_.data[slot] != nullptr; }

  Index column_stride(int slot) const { return arguments_.column_strides[slot]; }

  char* start(int slot, Index dense_stride = 0) const {
    if (kDense) return arguments_.data[slot] + digits_[0] * dense_stride;
    char* start = arguments_.data[slot] + digits_[0] * arguments_.row_strides[0][slot];
    if (arguments_.levels == 1) return start;
    for (int level = 1; level < kMostLevels; ++level) start += digits_[level] * arguments_.row_strides[level][slot];
    return start;
  }

  // For operands that hold one float a row, or one for all rows.
  float& scalar(int slot) const { return *reinterpret_cast<float*>(start(slot, arguments_.row_strides[0][slot])); }

  void report(int slot, float value) const {
    if (has(slot)) scalar(slot) = value;
  }

 private:
  const Arguments& arguments_;
  Index digits_[kMostLevels];
};
