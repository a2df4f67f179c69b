// One call of a CPU kernel, and the kernels' entry points, one for each instruction set.
#pragma once

constexpr bool kDense = false;

#include "../arguments.h"
#include "../options.h"

// In the order of FORMATS in backends/cpu.py.
enum class Format { absent, float32, float16, bfloat16, int32, int8, float8_e4m3fn };

// In the order of CAPABILITIES there.
enum class Instructions { baseline, avx2, avx512 };

// What the CUDA kernels get at compile time. backends/cpu.py packs it, as 32-bit integers.
struct Options {
  Instructions instructions;
  int backward;
  int width;
  int measured_width;
  Kind kind;
  Add add;
  Gating gating;
  int weight_offset;
  int post;
  int quantised;
  int float32_moments;  // LayerNorm of half-precision rows that the model first casts to float32
  Format sum, unit, product;
  Format formats[kSlots];
};

struct Job {
  Options options;
  Arguments arguments;
};

// Each thread brings kScratchRows rows of scratch_pitch(width) floats.
constexpr int kScratchRows = 8;
constexpr Index scratch_pitch(Index width) { return (width + 15) / 16 * 16 + 16; }

namespace baseline {
void run_rows(const Job& job, Index first, Index last, float* scratch);
}
namespace avx2 {
void run_rows(const Job& job, Index first, Index last, float* scratch);
}
namespace avx512 {
void run_rows(const Job& job, Index first, Index last, float* scratch);
}
