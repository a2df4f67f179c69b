// Number formats: how a vector of each is read into floats, rounded, and written back.

struct Float32 {
  static constexpr Text kText = "float32";
  using Element = float;
  using Raw = Floats;
  static INLINE Floats decode(Raw raw) { return raw; }
  static INLINE Raw encode(Floats values) { return values; }
  static INLINE Floats round(Floats values) { return values; }
};

struct Int32 {
  static constexpr Text kText = "int32";
  using Element = int;
  using Raw = Ints;
  static INLINE Floats decode(Raw raw) { return __builtin_convertvector(raw, Floats); }
};

typedef unsigned short Shorts __attribute__((vector_size(2 * kLanes)));
typedef unsigned char Bytes __attribute__((vector_size(kLanes)));

INLINE Bits widen(Shorts shorts) {
#if FASTNORM_LANES == 16
  return (Bits)_mm512_cvtepu16_epi32((__m256i)shorts);
#elif defined(FASTNORM_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
  return __builtin_convertvector(shorts, Bits);
#endif
}

INLINE Shorts narrow(Bits bits) {
#if FASTNORM_LANES == 16
  return (Shorts)_mm512_cvtepi32_epi16((__m512i)bits);
#elif defined(FASTNORM_AVX2)
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits), _mm256_extracti128_si256((__m256i)bits, 1));
#else
  return __builtin_convertvector(bits, Shorts);
#endif
}

// Drops the low `Dropped` bits, to nearest even.
template <int Dropped>
INLINE Bits shift_rounding(Bits bits) {
  return (bits + ((1u << (Dropped - 1)) - 1) + (bits >> Dropped & 1)) >> Dropped;
}

INLINE Floats magnitude(Floats values) { return (Floats)((Bits)values & 0x7fffffffu); }

// The code of a finite magnitude in a small float format.
template <int MantissaBits, int ExponentBias>
INLINE Bits small_float_code(Floats size) {
  const Floats smallest_normal = (Floats)(Bits{} + ((127u + 1 - ExponentBias) << 23));
  // Adding a number whose last bit is worth one subnormal step rounds to such steps.
  const Floats anchor = smallest_normal * static_cast<float>(1 << (23 - MantissaBits));
  const Bits subnormal = (Bits)(size + anchor) - (Bits)anchor;
  const Bits normal = shift_rounding<23 - MantissaBits>((Bits)size - ((127u - ExponentBias) << 23));
  return select(size < smallest_normal, subnormal, normal);
}

struct BFloat16 {
  static constexpr Text kText = "bfloat16";
  using Element = unsigned short;
  using Raw = Shorts;
  static INLINE Floats decode(Raw raw) { return (Floats)(widen(raw) << 16); }
  static INLINE Raw encode(Floats values) { return narrow(rounded_up(values) >> 16); }
  static INLINE Floats round(Floats values) { return (Floats)(rounded_up(values) & 0xffff0000u); }

  // The high half is the nearest even code. A NaN becomes all ones, as in torch's vector code.
  static INLINE Bits rounded_up(Floats values) {
    const Bits bits = (Bits)values;
#if FASTNORM_LANES == 16
    const __mmask16 odd = _mm512_test_epi32_mask((__m512i)bits, _mm512_set1_epi32(0x10000));
    const __m512i bias = _mm512_mask_blend_epi32(odd, _mm512_set1_epi32(0x7fff), _mm512_set1_epi32(0x8000));
    const __mmask16 number = _mm512_cmp_ps_mask(values, values, _CMP_ORD_Q);
    return (Bits)_mm512_mask_add_epi32(_mm512_set1_epi32(-1), number, (__m512i)bits, bias);
#else
    return (bits + 0x7fffu + (bits >> 16 & 1)) | (Bits)(values != values);
#endif
  }
};

struct Float16 {
  static constexpr Text kText = "float16";
  using Element = unsigned short;
  using Raw = Shorts;
#if FASTNORM_LANES == 16
  static INLINE Floats decode(Raw raw) { return _mm512_cvtph_ps((__m256i)raw); }
  static INLINE Raw encode(Floats values) { return (Shorts)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(FASTNORM_AVX2)
  static INLINE Floats decode(Raw raw) { return _mm256_cvtph_ps((__m128i)raw); }
  static INLINE Raw encode(Floats values) { return (Shorts)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
  static INLINE Floats decode(Raw raw) { return (Floats)vcvt_f32_f16((float16x4_t)raw); }
  static INLINE Raw encode(Floats values) { return (Shorts)vcvt_f16_f32((float32x4_t)values); }
#else
  static INLINE Floats decode(Raw raw) {
    const Bits bits = widen(raw), size = bits & 0x7fff;
    const Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
    const Bits normal = (size << 13) + ((127u - 15) << 23);
    const Bits finite = select((Ints)size < 0x400, subnormal, normal);
    return (Floats)(select((Ints)size < 0x7c00, finite, normal | 0x7f800000u) | (bits & 0x8000) << 16);
  }

  static INLINE Raw encode(Floats values) {
    const Floats size = magnitude(values);
    const Bits beyond = select(size != size, Bits{} + 0x7e00, Bits{} + 0x7c00);
    return narrow(select(size < 65536.f, small_float_code<10, 15>(size), beyond) | ((Bits)values >> 16 & 0x8000));
  }
#endif
  static INLINE Floats round(Floats values) { return decode(encode(values)); }
};

// Nearest even, saturating; NaN gives 0.
struct Int8 {
  static constexpr Text kText = "int8";
  using Element = unsigned char;
  using Raw = Bytes;

  static INLINE Raw encode(Floats values) {
    values = select(values > 127.f, splat(127.f), select(values < -128.f, splat(-128.f), values));
    // At this size floats count in ones, so the low byte is the code.
    const Bits codes = (Bits)(select(values == values, values, Floats{}) + 0x1.8p23f);
    return __builtin_convertvector(narrow(codes & 0xff), Bytes);
  }
};

// Nearest even, saturating.
struct Float8 {
  static constexpr Text kText = "float8_e4m3fn";
  using Element = unsigned char;
  using Raw = Bytes;
  static constexpr float kLargest = 448.f;

  static INLINE Raw encode(Floats values) {
    const Floats size = magnitude(values);
    const Bits code = small_float_code<3, 7>(select(size < kLargest, size, splat(kLargest)));
    return __builtin_convertvector(narrow(select(size != size, Bits{} + 0x7f, code) | ((Bits)values >> 24 & 0x80)),
                                   Bytes);
  }
};

// The first `count` elements of a vector, for the end of a row. What is not read is zero.
#if defined(FASTNORM_AVX512)
template <class Raw>
INLINE Raw read_part(const char* from, int count) {
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(Raw) == 64) return (Raw)_mm512_maskz_loadu_epi32(mask, from);
  if constexpr (sizeof(Raw) == 32 && kLanes == 8) return (Raw)_mm256_maskz_loadu_epi32(mask, from);
  if constexpr (sizeof(Raw) == 32 && kLanes == 16) return (Raw)_mm256_maskz_loadu_epi16(mask, from);
  if constexpr (sizeof(Raw) == 16) return (Raw)_mm_maskz_loadu_epi16(mask, from);
}

template <class Raw>
INLINE void write_part(char* to, Raw raw, int count) {
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(Raw) == 64) _mm512_mask_storeu_epi32(to, mask, (__m512i)raw);
  if constexpr (sizeof(Raw) == 32) _mm256_mask_storeu_epi16(to, mask, (__m256i)raw);
  if constexpr (sizeof(Raw) == 16) _mm_mask_storeu_epi8(to, mask, (__m128i)raw);
}
#else
template <class Raw>
__attribute__((noinline)) Raw read_part(const char* from, int count) {
  Raw raw = {};
  std::memcpy(&raw, from, count * (sizeof raw / kLanes));
  return raw;
}

template <class Raw>
__attribute__((noinline)) void write_part(char* to, Raw raw, int count) {
  std::memcpy(to, &raw, count * (sizeof raw / kLanes));
}
#endif

template <class Type>
INLINE Floats load(const char* row, Index column, int count = kLanes) {
  typename Type::Raw raw;
  const char* from = row + column * sizeof(typename Type::Element);
  if (count != kLanes) return Type::decode(read_part<decltype(raw)>(from, count));
  std::memcpy(&raw, from, sizeof raw);
  return Type::decode(raw);
}

template <class Type>
INLINE float load_one(const char* row, Index column) {
  typename Type::Element element;
  std::memcpy(&element, row + column * sizeof element, sizeof element);
  return Type::decode(typename Type::Raw{element})[0];
}

template <class Type>
INLINE void store(char* row, Index column, Floats values, int count = kLanes) {
  const typename Type::Raw raw = Type::encode(values);
  char* to = row + column * sizeof(typename Type::Element);
  if (count != kLanes) return write_part(to, raw, count);
  std::memcpy(to, &raw, sizeof raw);
}
