// Vectors of FASTNORM_LANES floats. loops.h includes this once for each width.

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))

constexpr int kLanes = FASTNORM_LANES;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int Ints __attribute__((vector_size(4 * kLanes)));
typedef unsigned Bits __attribute__((vector_size(4 * kLanes)));

INLINE Floats splat(float value) { return value - Floats{}; }

// `mask` is the result of a comparison.
template <class Vector>
INLINE Vector select(Ints mask, Vector if_true, Vector if_false) {
  return (Vector)((mask & (Ints)if_true) | (~mask & (Ints)if_false));
}

// Fused exactly where torch's build for the same instruction set fuses it. Nothing else is: see setup.py.
INLINE float multiply_add(float a, float b, float c) {
#if defined(FASTNORM_AVX2) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if FASTNORM_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif defined(FASTNORM_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#else
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = multiply_add(a[lane], b[lane], c[lane]);
  return c;
#endif
}

INLINE Floats square_root(Floats values) {
#if FASTNORM_LANES == 16
  return _mm512_sqrt_ps(values);
#elif defined(FASTNORM_AVX2)
  return _mm256_sqrt_ps(values);
#else
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
#endif
}

// Calls visit(column, count) along a row. Inlining makes `count` a constant for all but the last vector.
template <class Visit>
INLINE void for_each_vector(Index width, Visit visit) {
  Index column = 0;
#pragma GCC unroll 2
  for (; column + kLanes <= width; column += kLanes) visit(column, kLanes);
  if (column < width) visit(column, static_cast<int>(width & (kLanes - 1)));
}
