// The loops whose results do not depend on the width of a vector.

template <class Expression>
struct Map {
  static constexpr Text kText = Expression::kText;

  static void run(const Instruction& instruction, char* const* bases, Index rows) {
    Index width = instruction.width;
    Rows<Expression> row(instruction, bases);
    if (row.gapless(width)) width *= rows, rows = 1;
    for (; rows; --rows, row.advance()) {
      row.enter();
      for_each_vector(width, [&](Index column, int count) INLINED { row.write(column, count); });
    }
  }
};

// The bits of a magnitude sort as the magnitudes do, with NaN above all: it spreads, as in `amax`.
struct LargestMagnitude {
  static constexpr Text kText = "largest_magnitude:float32(float32)";

  static void run(const Instruction& instruction, char* const* bases, Index rows) {
    for (Rows<In<Float32>> row(instruction, bases); rows; --rows, row.advance()) {
      Ints lanes = {};
      for_each_vector(instruction.width, [&](Index column, int count) INLINED {
        const Ints size = (Ints)magnitude(row.at(column, count));
        lanes = size > lanes ? size : lanes;
      });
      int largest = 0;
      for (int lane = 0; lane < kLanes; ++lane) largest = lanes[lane] > largest ? lanes[lane] : largest;
      std::memcpy(row.result, &largest, sizeof largest);
    }
  }
};

// Looks up each 16-bit code in a table (backends/cpu/tables.py). Its second half is for threads that flush denormals.
struct LookUp {
  static constexpr Text kText = "look_up";

  static void run(const Instruction& instruction, char* const* bases, Index rows) {
    using Code = unsigned short;
    const volatile float denormal = 0x1p-140f;
    const Code* table = reinterpret_cast<Code*>(row_of(instruction.inputs[1], bases, 0)) + (denormal == 0 ? 65536 : 0);
    const Index width = instruction.width;
    for (Index row = 0; row < rows; ++row) {
      const Code* from = reinterpret_cast<Code*>(row_of(instruction.inputs[0], bases, row));
      Code* to = reinterpret_cast<Code*>(row_of(instruction.result, bases, row));
      Index column = 0;
      for (; column + 8 <= width; column += 8) {
        // Faster than a store for each, and on AMD's processors than a gather.
        Code results __attribute__((vector_size(16)));
        for (int lane = 0; lane < 8; ++lane) results[lane] = table[from[column + lane]];
        std::memcpy(to + column, &results, sizeof results);
      }
      for (; column < width; ++column) to[column] = table[from[column]];
    }
  }
};

// Moves elements. Tensors with gaps between their columns go through this loop.
template <class Element, class Pair>
struct Copy {
  static constexpr Index kSize = sizeof(Element);
  static constexpr Text kText = kSize == 1 ? "copy:1" : kSize == 2 ? "copy:2" : "copy:4";

  static void run(const Instruction& instruction, char* const* bases, Index rows) {
    const Operand source = instruction.inputs[0], result = instruction.result;
    const Index width = instruction.width;
    const char* from = row_of(source, bases, 0);
    char* to = row_of(result, bases, 0);
    for (; rows; --rows, from += source.pitch, to += result.pitch) {
      if (result.stride == kSize && source.stride == kSize && width > 1) {
        std::memmove(to, from, width * kSize);
      } else if (result.stride == kSize && source.stride == 2 * kSize && width > kStep) {
        every_other(to, from, width);
      } else {
        for (Index column = 0; column < width; ++column) {
          std::memmove(to + column * result.stride, from + column * source.stride, kSize);
        }
      }
    }
  }

  static constexpr Index kStep = 32 / sizeof(Pair);
  typedef Pair Pairs __attribute__((vector_size(32)));
  typedef Element Elements __attribute__((vector_size(16)));

  // Keeps the first of each pair. The last element may end the tensor, so the last step keeps the second of each.
  static INLINE void every_other(char* to, const char* from, Index width) {
    const auto step = [=](Index column, Index back) INLINED {
      Pairs pairs;
      std::memcpy(&pairs, from + (2 * column - back) * kSize, sizeof pairs);
      const Elements kept = __builtin_convertvector(pairs >> back * kSize * 8, Elements);
      std::memcpy(to + column * kSize, &kept, sizeof kept);
    };
    for (Index column = 0; column + kStep < width; column += kStep) step(column, 0);
    step(width - kStep, 1);
  }
};

// Takes the columns of two inputs in turn.
template <class Element>
struct Interleave {
  static constexpr Text kText = sizeof(Element) == 2 ? "interleave:2" : "interleave:4";

  static void run(const Instruction& instruction, char* const* bases, Index rows) {
    const auto row = [&](const Operand& operand, Index number)
                         INLINED { return reinterpret_cast<Element*>(row_of(operand, bases, number)); };
    for (Index number = 0; number < rows; ++number) {
      weave(row(instruction.result, number), row(instruction.inputs[0], number), row(instruction.inputs[1], number),
            instruction.width);
    }
  }

  static INLINE void weave(Element* __restrict to, const Element* even, const Element* odd, Index width) {
    for (Index column = 0; column < width; ++column) {
      to[2 * column] = even[column];
      to[2 * column + 1] = odd[column];
    }
  }
};
