// A span is some columns of one row of one slot: what a load reads, or a store writes.
#pragma once

#include "row.cuh"
#include "vectors.cuh"

// Where one of a thread's vectors lies: at which of the thread's steps along the span, and from which column.
struct Place {
  int step, column;
};

template <class Type>
Type& global(char* address) {
  __builtin_assume(__isGlobal(address));
  return *reinterpret_cast<Type*>(address);
}

// Aligned columns without gaps, which move a vector at a time. With Stride 2 each column brings its right neighbour.
template <class Format, int Stride = 1>
class Span {
  using Moved = Vector<Format, Stride * kVector>;

 public:
  explicit Span(char* start) : start_(start) {}
  Span(const Row& row, int slot, long long first = 0) : start_(row.start(slot) + first * Format::kBytes) {}

  Moved load(Place at) const { return {words(at)}; }

  void store(Place at, Moved vector) const { words(at) = vector.words; }

 private:
  auto& words(Place at) const {
    return global<Words<Moved::kWords>>(start_ + static_cast<long long>(at.column) * Stride * Format::kBytes);
  }

  char* start_;
};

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

// Columns that move one by one, which serves any address and any stride.
template <class Format>
class Scattered {
 public:
  Scattered(const Row& row, int slot, int first = 0, int stride = 1) {
    const long long pitch = kReadsColumnStrides ? row.job.column_strides[slot] : Format::kBytes;
    start_ = row.start(slot) + first * pitch;
    stride_ = stride * pitch;
  }

  Vector<Format> load(Place at) const {
    return Vector<Format>::of_bits([&](int i) { return bits(at.column + i); });
  }

  void store(Place at, Vector<Format> vector) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) bits(at.column + i) = vector.bits(i);
  }

  // For a span of one column.
  float load() const { return Format::decode(bits(0), 0); }
  void store(float value) const { bits(0) = repeat<Format>(value).bits(0); }

 private:
  auto& bits(int column) const { return global<typename Unsigned<Format::kBytes>::Type>(start_ + column * stride_); }

  char* start_;
  long long stride_;
};
