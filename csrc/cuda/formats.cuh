// Number formats. Each says how its values sit in a 32-bit word, so that rows stay packed in registers.
// Written against PTX, because users have no CUDA toolkit and so no cuda_fp16.h.
#pragma once

struct float32 {
  static constexpr int kBytes = 4;
  static float decode(unsigned word, int) { return __uint_as_float(word); }
  static unsigned encode(const float* values) { return __float_as_uint(values[0]); }
};

// The result of a comparison: 0 or 1, as a float32.
struct truth : float32 {
  static unsigned encode(const float* values) { return __float_as_uint(values[0] != 0.f ? 1.f : 0.f); }
};

struct int32 {
  static constexpr int kBytes = 4;
  static float decode(unsigned word, int) { return static_cast<float>(static_cast<int>(word)); }
};

struct float16 {
  static constexpr int kBytes = 2;

  static float decode(unsigned word, int index) {
    unsigned short halves[2];
    float value;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(halves[index]));
    return value;
  }

  static unsigned encode(const float* values) {
    unsigned word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
#else
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(values[0]), "f"(values[1]));
#endif
    return word;
  }
};

struct bfloat16 {
  static constexpr int kBytes = 2;

  static float decode(unsigned word, int index) { return __uint_as_float(index ? word & 0xffff0000u : word << 16); }

  static unsigned encode(const float* values) {
#if __CUDA_ARCH__ >= 800
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(values[1]), "f"(values[0]));
    return word;
#else
    return nearest_even(values[0]) | nearest_even(values[1]) << 16;
#endif
  }

  static unsigned nearest_even(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  }
};

// Nearest even, saturating; NaN gives 0.
struct int8 {
  static constexpr int kBytes = 1;

  static unsigned encode(const float* values) {
    int codes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i] = __float2int_rn(values[i]);
    unsigned high, word;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(high) : "r"(codes[3]), "r"(codes[2]));
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(codes[1]), "r"(codes[0]), "r"(high));
    return word;
  }
};

// Nearest even, saturating.
struct float8_e4m3fn {
  static constexpr int kBytes = 1;
  static constexpr float kLargest = 448.f;

  static unsigned encode(const float* values) {
#if __CUDA_ARCH__ >= 890
    unsigned short low, high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(values[1]), "f"(values[0]));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(values[3]), "f"(values[2]));
    return low | static_cast<unsigned>(high) << 16;
#else
    return code(values[0]) | code(values[1]) << 8 | code(values[2]) << 16 | code(values[3]) << 24;
#endif
  }

  static unsigned code(float value) {
    if (value != value) return 0x7f;
    const unsigned sign = __float_as_uint(value) >> 24 & 0x80;
    const float size = fminf(fabsf(value), kLargest);
    if (size < 0x1p-6f) return sign | __float2int_rn(size * 0x1p9f);  // subnormals count in steps of 2^-9
    const unsigned bits = __float_as_uint(size) - ((127 - 7) << 23);
    return sign | (bits + 0x7ffffu + (bits >> 20 & 1)) >> 20;
  }
};
