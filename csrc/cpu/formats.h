// Number formats: how a vector of each is read into floats, rounded, and written back.

struct Float32 {
  using Element = float;
  using Raw = Floats;
  static INLINE Floats decode(Raw raw) { return raw; }
  static INLINE Raw encode(Floats values) { return values; }
  static INLINE Floats round(Floats values) { return values; }
};

struct Int32 {
  using Element = int;
  using Raw = Ints;
  static INLINE Floats decode(Raw raw) { return __builtin_convertvector(raw, Floats); }
};

typedef unsigned short Shorts __attribute__((vector_size(2 * kLanes)));
typedef unsigned char Bytes __attribute__((vector_size(kLanes)));

INLINE Bits widen(Shorts shorts) {
#if defined(FASTNORM_AVX512)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)shorts);
#elif defined(FASTNORM_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
  return __builtin_convertvector(shorts, Bits);
#endif
}

INLINE Shorts narrow(Bits bits) {
#if defined(FASTNORM_AVX512)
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
  using Element = unsigned short;
  using Raw = Shorts;
  static INLINE Floats decode(Raw raw) { return (Floats)(widen(raw) << 16); }
  static INLINE Raw encode(Floats values) { return narrow(rounded_up(values) >> 16); }
  static INLINE Floats round(Floats values) { return (Floats)(rounded_up(values) & 0xffff0000u); }

  // The high half is the nearest even code. A NaN becomes all ones, as in torch's vector code.
  static INLINE Bits rounded_up(Floats values) {
    const Bits bits = (Bits)values;
    return (bits + 0x7fffu + (bits >> 16 & 1)) | (Bits)(values != values);
  }
};

struct Float16 {
  using Element = unsigned short;
  using Raw = Shorts;
#if defined(FASTNORM_AVX512)
  static INLINE Floats decode(Raw raw) { return _mm512_cvtph_ps((__m256i)raw); }
  static INLINE Raw encode(Floats values) { return (Shorts)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(FASTNORM_AVX2)
  static INLINE Floats decode(Raw raw) { return _mm256_cvtph_ps((__m128i)raw); }
  static INLINE Raw encode(Floats values) { return (Shorts)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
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
  using Element = unsigned char;
  using Raw = Bytes;
  static constexpr float kLargest = 127.f;

  static INLINE Raw encode(Floats values) {
    values = select(values > 127.f, splat(127.f), select(values < -128.f, splat(-128.f), values));
    // At this size floats count in ones, so the low byte is the code.
    const Bits codes = (Bits)(select(values == values, values, Floats{}) + 0x1.8p23f);
    return __builtin_convertvector(narrow(codes & 0xff), Bytes);
  }
};

// Nearest even, saturating.
struct Float8 {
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

template <class Type>
INLINE Floats load(const void* row, Index column, int count = kLanes) {
  typename Type::Raw raw = {};
  std::memcpy(&raw, static_cast<const typename Type::Element*>(row) + column, count * sizeof(typename Type::Element));
  return Type::decode(raw);
}

template <class Type>
INLINE void store(void* row, Index column, Floats values, int count = kLanes) {
  const typename Type::Raw raw = Type::encode(values);
  std::memcpy(static_cast<typename Type::Element*>(row) + column, &raw, count * sizeof(typename Type::Element));
}

// Calls use(Type{}) with the type of a floating-point format, which takes the choice out of its loop.
template <class Use>
INLINE void with_type(Format format, Use use) {
  if (format == Format::bfloat16) return use(BFloat16{});
  if (format == Format::float16) return use(Float16{});
  use(Float32{});
}

INLINE Index bytes_of(Format format) {
  if (format == Format::int8 || format == Format::float8_e4m3fn) return 1;
  return format == Format::float16 || format == Format::bfloat16 ? 2 : 4;
}
