// The loops for x86-64 with AVX2, FMA and F16C.
#if defined(__x86_64__)

// Before the pragma, so that no shared inline function is built with these instructions.
#include <immintrin.h>

#include <cstring>
#include <type_traits>

#include "instruction.h"
#include "product.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define FASTNORM_AVX2
namespace avx2 {
#include "loops.h"
#include "product_loop.h"
}  // namespace avx2

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
