// The loops for x86-64 with AVX-512, in the parts that torch's own build for it needs.
#if defined(__x86_64__)

#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics
#endif

// Before the pragma, so that no shared inline function is built with these instructions.
#include <immintrin.h>

#include <cstring>
#include <type_traits>

#include "instruction.h"
#include "product.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512vl,avx512bw,avx512dq,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512vl,avx512bw,avx512dq,fma,f16c")
#endif

#define FASTNORM_AVX2
#define FASTNORM_AVX512
namespace avx512 {
#include "loops.h"
#include "product_loop.h"
}  // namespace avx512

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
