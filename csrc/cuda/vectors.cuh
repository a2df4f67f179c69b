// kVector neighbouring values of a row: in float32 for arithmetic, packed for holding, loading and storing.
#pragma once

#include "arguments.h"
#include "formats.cuh"

// Kernels are compiled without fused multiply-add, so each operator rounds by itself, as in eager PyTorch.
struct Floats {
  float at[kVector];

  Floats() = default;

  Floats(float value) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) at[i] = value;
  }

  template <class Function>
  static Floats from(Function value_at) {
    Floats result;
#pragma unroll
    for (int i = 0; i < kVector; ++i) result.at[i] = value_at(i);
    return result;
  }
};

inline Floats operator+(Floats a, Floats b) {
  return Floats::from([&](int i) { return a.at[i] + b.at[i]; });
}
inline Floats operator-(Floats a, Floats b) {
  return Floats::from([&](int i) { return a.at[i] - b.at[i]; });
}
inline Floats operator*(Floats a, Floats b) {
  return Floats::from([&](int i) { return a.at[i] * b.at[i]; });
}
inline Floats operator/(Floats a, Floats b) {
  return Floats::from([&](int i) { return a.at[i] / b.at[i]; });
}
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats::from([&](int i) { return fmaf(a.at[i], b.at[i], c.at[i]); });
}

template <int Bytes>
struct Unsigned;
template <>
struct Unsigned<1> {
  using Type = unsigned char;
};
template <>
struct Unsigned<2> {
  using Type = unsigned short;
};
template <>
struct Unsigned<4> {
  using Type = unsigned;
};

template <class Format>
struct Packed {
  using Element = typename Unsigned<Format::kBytes>::Type;
  static constexpr int kPerWord = 4 / Format::kBytes;
  static constexpr int kWords = (kVector + kPerWord - 1) / kPerWord;
  // Otherwise values move one by one, which serves any address and any column stride.
  static constexpr bool kMovesWhole = kAligned && kVector >= kPerWord;

  struct alignas(kWords < 4 ? 4 * kWords : 16) Words {
    unsigned at[kWords];
  } words;

  Packed() = default;

  explicit Packed(Floats values) {
    float padded[kWords * kPerWord] = {};
#pragma unroll
    for (int i = 0; i < kVector; ++i) padded[i] = values.at[i];
#pragma unroll
    for (int word = 0; word < kWords; ++word) words.at[word] = Format::encode(padded + word * kPerWord);
  }

  Floats floats() const {
    return Floats::from([&](int i) { return Format::decode(words.at[i / kPerWord], i % kPerWord); });
  }

  // The same, for a second reading once `awaited` is known. Left to itself the compiler keeps the floats of the
  // first reading, in twice the registers, so for long rows the words pass through a zero that it cannot see.
  Floats floats_after(float awaited) const {
    Packed copy = *this;
    if constexpr (kPerWord > 1 && kResident && kWidth > 32 * kThreads) {
      const unsigned zero = __float_as_uint(awaited) & blockIdx.z;
#pragma unroll
      for (int word = 0; word < kWords; ++word) copy.words.at[word] ^= zero;
    }
    return copy.floats();
  }
};

template <class Format>
Floats round_to(Floats values) {
  return Packed<Format>(values).floats();
}

// One row of one operand.
template <class Format>
class Span {
  using Vector = Packed<Format>;

 public:
  Span(const Row& row, int slot)
      : start_(row.start(slot, slot == kWeight || slot == kBias ? 0 : kWidth * Format::kBytes)),
        stride_(kAligned ? Format::kBytes : row.column_stride(slot)) {}

  explicit Span(char* contiguous) : start_(contiguous), stride_(Format::kBytes) {}

  Vector load(int column) const {
    Vector vector = {};
    if constexpr (kPresent<Format> && Vector::kMovesWhole) {
      vector.words = at<typename Vector::Words>(column);
    } else if constexpr (kPresent<Format>) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const unsigned bits = at<typename Vector::Element>(column + i);
        vector.words.at[i / Vector::kPerWord] |= bits << shift(i);
      }
    }
    return vector;
  }

  void store(int column, Vector vector) const {
    if constexpr (Vector::kMovesWhole) {
      at<typename Vector::Words>(column) = vector.words;
    } else {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        at<typename Vector::Element>(column + i) = vector.words.at[i / Vector::kPerWord] >> shift(i);
      }
    }
  }

  // Has the L2 cache fetch the row that lies `rows` further on, so that memory is busy while a long row is worked on.
  void prefetch(Index rows) const {
#if __CUDA_ARCH__ >= 900
    constexpr unsigned kRowBytes = kWidth * Format::kBytes;
    if constexpr (kPresent<Format> && kDense && kRowBytes % 16 == 0) {
      const auto address = __cvta_generic_to_global(start_ + rows * kRowBytes);
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "n"(kRowBytes) : "memory");
    }
#endif
  }

 private:
  static int shift(int index) { return index % Vector::kPerWord * 8 * Format::kBytes; }

  template <class Type>
  Type& at(int column) const {
    char* address = start_ + column * stride_;
    __builtin_assume(__isGlobal(address));
    return *reinterpret_cast<Type*>(address);
  }

  char* start_;
  Index stride_;
};
