// The elementwise operations of program/operations.py, with the bits of torch's CUDA kernels.
//
// Within one of torch's kernels the compiler fuses a multiplication with the addition after it, and it does the same
// here. It must not do so across two operations, so a result that is a product comes from __fmul_rn, which never fuses.
#pragma once

#include "vectors.cuh"

namespace op {

// Makes name<Format>(values...) of a function of floats. backends/cuda reads the names off these lines.
#define OPERATION(name, ...)                            \
  template <class Format, class... Values>              \
  auto name(Values... values) {                         \
    return elementwise<Format>(__VA_ARGS__, values...); \
  }

constexpr float kRootHalf = 0.70710678118654752440, kNormalPeak = 0.39894228040143267794;
constexpr float kGeluScale = 0.79788456080286535588, kGeluCubic = 0.044715;

// Adding -0 changes nothing. Torch's LayerNorm for rows that are not whole quads adds +0, which turns -0 into +0.
constexpr float kNoBias = kLaneVector == 4 ? -0.f : 0.f;

inline float logistic(float x) { return 1.f / (1.f + expf(-x)); }
inline float normal_below(float x) { return 0.5f * (1.f + erff(x * kRootHalf)); }
inline float gelu_curve(float x) { return tanhf(kGeluScale * (x + kGeluCubic * (x * x * x))); }
inline float mish_curve(float x) { return tanhf(log1pf(expf(x))); }

// Versions of torch differ in whether a bound of +0 leaves -0 as it is.
inline float at_least(float x, float low) { return x != x || (kClampKeepsZeros && x == low) ? x : fmaxf(x, low); }
inline float at_most(float x, float high) { return x != x || (kClampKeepsZeros && x == high) ? x : fminf(x, high); }

OPERATION(cast, [](float a) { return a; })
OPERATION(quantise, [](float a) { return a; })  // the format rounds and saturates
OPERATION(neg, [](float a) { return -a; })
OPERATION(abs, [](float a) { return fabsf(a); })
OPERATION(add, [](float a, float b) { return __fadd_rn(a, b); })
OPERATION(sub, [](float a, float b) { return __fsub_rn(a, b); })
OPERATION(mul, [](float a, float b) { return __fmul_rn(a, b); })
OPERATION(div, [](float a, float b) { return __fdiv_rn(a, b); })
OPERATION(less, [](float a, float b) { return a < b ? 1.f : 0.f; })
OPERATION(less_equal, [](float a, float b) { return a <= b ? 1.f : 0.f; })
OPERATION(equal, [](float a, float b) { return a == b ? 1.f : 0.f; })
OPERATION(where, [](float truth, float a, float b) { return truth != 0.f ? a : b; })

OPERATION(sqrt, [](float x) { return sqrtf(x); })
OPERATION(rsqrt, [](float x) { return rsqrtf(x); })
OPERATION(reciprocal, [](float x) { return 1.f / x; })
OPERATION(pow, [](float x, float exponent) { return powf(x, rounded<Format>(exponent)); })
OPERATION(exp, [](float x) { return expf(x); })
OPERATION(expm1, [](float x) { return expm1f(x); })
OPERATION(erf, [](float x) { return erff(x); })
OPERATION(clamp_min, at_least)
OPERATION(clamp_max, at_most)
OPERATION(tanh, [](float x) { return tanhf(x); })
OPERATION(sigmoid, logistic)
OPERATION(silu, [](float x) { return x / (1.f + expf(-x)); })
OPERATION(gelu, [](float x) { return __fmul_rn(x * 0.5f, 1.f + erff(x * kRootHalf)); })
OPERATION(gelu_tanh, [](float x) { return __fmul_rn(0.5f * x, 1.f + gelu_curve(x)); })
OPERATION(mish, [](float x) { return __fmul_rn(x, mish_curve(x)); })
OPERATION(softplus, [](float x, float beta, float top) { return x * beta > top ? x : log1pf(expf(x * beta)) / beta; })
OPERATION(hardswish, [](float x) { return __fmul_rn(x * fminf(fmaxf(x + 3.f, 0.f), 6.f), 1.f / 6.f); })
OPERATION(leaky_relu, [](float x, float slope) { return x > 0.f ? x : __fmul_rn(x, slope); })
OPERATION(relu, [](float x) { return at_least(x, 0.f); })
OPERATION(hardtanh, [](float x, float low, float high) { return at_most(at_least(x, low), high); })

// The first two compute in the tensors' own format.
OPERATION(tanh_backward, [](float grad, float y) {
  return __fmul_rn(grad, Format::kBytes == 4 ? fmaf(-y, y, 1.f) : rounded<Format>(1.f - rounded<Format>(y * y)));
})
OPERATION(sigmoid_backward,
          [](float grad, float y) { return __fmul_rn(rounded<Format>(grad * rounded<Format>(1.f - y)), y); })
OPERATION(silu_backward,
          [](float grad, float x) { return __fmul_rn(grad * logistic(x), 1.f + x * (1.f - logistic(x))); })
OPERATION(gelu_backward, [](float grad, float x) {
  return __fmul_rn(grad, normal_below(x) + __fmul_rn(x, expf(-0.5f * x * x) * kNormalPeak));
})
OPERATION(gelu_tanh_backward, [](float grad, float x) {
  const float curve = gelu_curve(x), inner_slope = kGeluScale * (1.f + 3.f * kGeluCubic * (x * x));
  return __fmul_rn(grad, 0.5f * (1.f + curve) + __fmul_rn(0.5f * x * (1.f - curve * curve), inner_slope));
})
OPERATION(mish_backward, [](float grad, float x) {
  const float curve = mish_curve(x);
  return __fmul_rn(grad, curve + x * logistic(x) * (1.f - curve * curve));
})
OPERATION(softplus_backward, [](float grad, float x, float beta, float top) {
  const float power = expf(x * beta);
  return x * beta > top ? grad : grad * power / (power + 1.f);
})
OPERATION(hardswish_backward, [](float grad, float x) {
  return x <= -3.f ? 0.f : x < 3.f ? __fmul_rn(grad, x / 3.f + 0.5f) : grad;
})
OPERATION(leaky_relu_backward, [](float grad, float x, float slope) { return x > 0.f ? grad : __fmul_rn(grad, slope); })
OPERATION(threshold_backward, [](float grad, float x, float low) { return x <= rounded<Format>(low) ? 0.f : grad; })
OPERATION(hardtanh_backward,
          [](float grad, float x, float low, float high) { return x <= low || x >= high ? 0.f : grad; })

OPERATION(layer_norm, [](float x, float mean, float rstd, float, float weight = 1.f, float bias = kNoBias) {
  return fmaf(weight, __fsub_rn(x, mean) * rstd, bias);
})
OPERATION(rms_norm, [](float x, float rstd, float, float weight = 1.f) { return __fmul_rn(weight, x * rstd); })

// Shortcuts for vectors that have the step's format already, two values at a time and without conversions. Rounding
// once gives the same bits as rounding to float32 first, since float32 has over twice the digits.
#define PAIRED(name, Pair, instruction)                                                              \
  template <class Format, class = typename Same<Format, Pair>::Yes>                                  \
  Vector<Pair> name(Vector<Pair> a, Vector<Pair> b) {                                                \
    return Vector<Pair>::of_words([&](int word) {                                                    \
      unsigned result;                                                                               \
      asm(instruction " %0, %1, %2;" : "=r"(result) : "r"(a.words.at[word]), "r"(b.words.at[word])); \
      return result;                                                                                 \
    });                                                                                              \
  }

template <class A, class B>
struct Same {};
template <class A>
struct Same<A, A> {
  using Yes = void;
};

template <int Bytes>
struct Narrow {};
template <>
struct Narrow<2> {
  using Yes = void;
};

PAIRED(add, float16, "add.rn.f16x2")
PAIRED(sub, float16, "sub.rn.f16x2")
PAIRED(mul, float16, "mul.rn.f16x2")
#if __CUDA_ARCH__ >= 900
PAIRED(add, bfloat16, "add.rn.bf16x2")
PAIRED(sub, bfloat16, "sub.rn.bf16x2")
PAIRED(mul, bfloat16, "mul.rn.bf16x2")
#endif

// In 16 bits torch rounds after each step of these two, so they can go in pairs as well.
template <class Format, class = typename Narrow<Format::kBytes>::Yes>
Vector<Format> tanh_backward(Vector<Format> grad, Vector<Format> y) {
  return mul<Format>(grad, sub<Format>(repeat<Format>(1.f), mul<Format>(y, y)));
}

template <class Format>
Vector<Format> sigmoid_backward(Vector<Format> grad, Vector<Format> y) {
  return mul<Format>(mul<Format>(grad, sub<Format>(repeat<Format>(1.f), y)), y);
}

template <class Format>
Vector<Format> neg(Vector<Format> a) {
  constexpr unsigned kSigns = Format::kBytes == 2 ? 0x80008000u : 0x80000000u;
  return Vector<Format>::of_words([&](int word) { return a.words.at[word] ^ kSigns; });
}

}  // namespace op
