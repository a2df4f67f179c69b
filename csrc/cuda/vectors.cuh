// Neighbouring values of a row: packed in their format for holding and moving, in float32 for arithmetic.
#pragma once

#include "formats.cuh"

struct Floats {
  float at[kVector];

  void operator+=(const Floats& other) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) at[i] = __fadd_rn(at[i], other.at[i]);
  }
};

template <int Count>
struct alignas(Count < 4 ? 4 * Count : 16) Words {
  unsigned at[Count];
};

template <class Format, int Count = kVector>
struct Vector {
  static constexpr int kPerWord = 4 / Format::kBytes;
  static constexpr int kWords = (Count + kPerWord - 1) / kPerWord;

  Words<kWords> words;

  // Rounds value_at(0), ..., value_at(Count - 1) to the format.
  template <class ValueAt>
  static Vector of_values(ValueAt value_at) {
    float values[kWords * kPerWord] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = value_at(i);
    return of_words([&](int word) { return Format::encode(values + word * kPerWord); });
  }

  template <class BitsAt>
  static Vector of_bits(BitsAt bits_at) {
    Vector vector = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) vector.words.at[i / kPerWord] |= static_cast<unsigned>(bits_at(i)) << shift(i);
    return vector;
  }

  template <class WordAt>
  static Vector of_words(WordAt word_at) {
    Vector vector;
#pragma unroll
    for (int word = 0; word < kWords; ++word) vector.words.at[word] = word_at(word);
    return vector;
  }

  float operator[](int i) const { return Format::decode(words.at[i / kPerWord], i % kPerWord); }

  unsigned bits(int i) const { return words.at[i / kPerWord] >> shift(i) & ~0u >> (32 - 8 * Format::kBytes); }

  Floats floats() const {
    Floats values;
#pragma unroll
    for (int i = 0; i < kVector; ++i) values.at[i] = (*this)[i];
    return values;
  }

 private:
  static int shift(int i) { return i % kPerWord * 8 * Format::kBytes; }
};

// One value for all columns.
template <class Format>
Vector<Format> repeat(float value) {
  return Vector<Format>::of_values([&](int) { return value; });
}

// Columns with stride 2 move together with their neighbours, so that memory sees whole vectors.
template <class Format>
Vector<Format> evens(Vector<Format, 2 * kVector> pairs) {
  return Vector<Format>::of_bits([&](int i) { return pairs.bits(2 * i); });
}

template <class Format>
Vector<Format> odds(Vector<Format, 2 * kVector> pairs) {
  return Vector<Format>::of_bits([&](int i) { return pairs.bits(2 * i + 1); });
}

template <class Format>
Vector<Format, 2 * kVector> interleave(Vector<Format> even, Vector<Format> odd) {
  return Vector<Format, 2 * kVector>::of_bits([&](int i) { return (i % 2 ? odd : even).bits(i / 2); });
}

// What is left of a value once it is stored in this format.
template <class Format>
float rounded(float value) {
  if constexpr (Format::kBytes == 1) {
    return value;  // no step reads a code, and its store will round it
  } else {
    return Vector<Format, 1>::of_values([&](int) { return value; })[0];
  }
}

// A step's value is a Vector, or a float if it is the same for the whole row.
template <class Value>
constexpr bool kIsScalar = false;
template <>
constexpr bool kIsScalar<float> = true;

inline float element(float value, int) { return value; }

template <class Format>
float element(const Vector<Format>& vector, int i) {
  return vector[i];
}

// Applies a function of floats to each column, and rounds its results to the format.
template <class Format, class Function, class... Values>
auto elementwise(Function function, Values... values) {
  if constexpr ((kIsScalar<Values> && ...)) {
    return rounded<Format>(function(values...));
  } else {
    return Vector<Format>::of_values([&](int i) { return function(element(values, i)...); });
  }
}
