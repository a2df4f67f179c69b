// A program as the interpreter gets it. backends/cpu packs these structs, as 64-bit integers.
#pragma once

#include <cstdint>

using Index = long long;

constexpr int kMostLevels = 4, kMostOperands = 6;

// Operands count from a base: the thread's scratch, the job's constants, a table, or a slot's current row.
constexpr int kScratch = 0, kConstants = 1, kFirstGiven = 2, kMostBases = 64;

// In bytes. For a slot, Python gives `offset` and `stride` in columns, and `Job` converts them and sets `pitch`.
struct Operand {
  Index base, offset;
  Index stride;  // from column to column. Most loops take it to be an element.
  Index pitch;   // from row to row
};

struct Instruction;

// Runs one instruction for a batch of rows.
using Loop = void (*)(const Instruction&, char* const* bases, Index rows);

struct Instruction {
  Loop loop;
  Index width;
  Operand result, inputs[kMostOperands];
};

// A string that is put together at compile time.
struct Text {
  char letters[120] = {};
  int size = 0;

  constexpr Text(const char* text) { append(text); }
  constexpr Text operator+(const Text& other) const { return Text(*this).append(other.letters); }

 private:
  constexpr Text& append(const char* text) {
    while (*text) letters[size++] = *text++;
    return *this;
  }
};

// Takes each loop with what it computes, such as "mul:bfloat16(float32,single)". Python picks loops by that text.
struct Catalogue {
  virtual void add(const char* text, Loop loop) = 0;
};

namespace baseline {
void list_loops(Catalogue& catalogue);
}
namespace avx2 {
void list_loops(Catalogue& catalogue);
}
namespace avx512 {
void list_loops(Catalogue& catalogue);
}
