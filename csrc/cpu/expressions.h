// What a loop computes for each column, as a type: Mul<BFloat16, In<Float32>, Single> multiplies a row of float32 by
// one value and rounds to bfloat16. Each leaf takes the instruction's next input.

INLINE char* row_of(const Operand& operand, char* const* bases, Index row) {
  return bases[operand.base] + operand.offset + row * operand.pitch;
}

struct Cursor {
  const char* row;
  Index pitch;
  float single;
};

// A row of this format.
template <class Type>
struct In {
  static constexpr Text kText = Type::kText;
  static constexpr int kInputs = 1;

  static INLINE bool gapless(Cursor*& next, Index width) {
    return next++->pitch == width * Index{sizeof(typename Type::Element)};
  }
  static INLINE void enter(Cursor*& next) { ++next; }
  static INLINE Floats at(Cursor*& next, Index column, int count) { return load<Type>(next++->row, column, count); }
};

// One float32 for all columns of a row.
struct Single {
  static constexpr Text kText = "single";
  static constexpr int kInputs = 1;

  static INLINE bool gapless(Cursor*& next, Index) { return next++->pitch == 0; }
  static INLINE void enter(Cursor*& next) {
    std::memcpy(&next->single, next->row, sizeof(float));
    ++next;
  }
  static INLINE Floats at(Cursor*& next, Index, int) { return splat(next++->single); }
};

template <class Operation, class Type, class First, class... Rest>
struct Apply {
  using Result = Type;
  static constexpr Text kText =
      ((Operation::kText + ":" + Type::kText + "(" + First::kText) + ... + (Text(",") + Rest::kText)) + ")";
  static constexpr int kInputs = (First::kInputs + ... + Rest::kInputs);

  static INLINE bool gapless(Cursor*& next, Index width) {
    return (First::gapless(next, width) && ... && Rest::gapless(next, width));
  }
  static INLINE void enter(Cursor*& next) { (First::enter(next), ..., Rest::enter(next)); }
  static INLINE Floats at(Cursor*& next, Index column, int count) {
    return Type::round(unrounded(next, column, count));
  }
  static INLINE Floats unrounded(Cursor*& next, Index column, int count) {
    // Braces are evaluated from left to right, and a call's arguments are not.
    const Floats inputs[3] = {First::at(next, column, count), Rest::at(next, column, count)...};
    return Operation::of(inputs[0], inputs[1], inputs[2]);
  }
};

INLINE Floats truth(Ints mask) { return select(mask, splat(1.f), Floats{}); }

#define FASTNORM_OPERATION(Name, text, result)                                                                 \
  struct Name##Operation {                                                                                     \
    static constexpr Text kText = text;                                                                        \
    static INLINE Floats of(Floats a, [[maybe_unused]] Floats b, [[maybe_unused]] Floats c) { return result; } \
  };                                                                                                           \
  template <class Type, class... Inputs>                                                                       \
  using Name = Apply<Name##Operation, Type, Inputs...>

FASTNORM_OPERATION(Cast, "cast", a);
FASTNORM_OPERATION(Neg, "neg", -a);
FASTNORM_OPERATION(Abs, "abs", magnitude(a));
FASTNORM_OPERATION(Square, "square", (a * a));
FASTNORM_OPERATION(Rsqrt, "rsqrt", 1.f / square_root(a));
FASTNORM_OPERATION(Add, "add", a + b);
FASTNORM_OPERATION(Sub, "sub", a - b);
FASTNORM_OPERATION(Mul, "mul", (a * b));
FASTNORM_OPERATION(Div, "div", a / b);
FASTNORM_OPERATION(MultiplyAdd, "multiply_add", multiply_add(a, b, c));
FASTNORM_OPERATION(Less, "less", truth(a < b));
FASTNORM_OPERATION(LessEqual, "less_equal", truth(a <= b));
FASTNORM_OPERATION(Equal, "equal", truth(a == b));
FASTNORM_OPERATION(Where, "where", select(a != 0.f, b, c));
// A NaN on either side wins. Between zeros of either sign, `a` does.
FASTNORM_OPERATION(ClampMin, "clamp_min", select((a < b) | (b != b), b, a));
FASTNORM_OPERATION(ClampMax, "clamp_max", select((a > b) | (b != b), b, a));

#undef FASTNORM_OPERATION

// Walks down the rows of an instruction's operands. All of it is meant to end up in registers.
template <class Expression>
struct Rows {
  static_assert(Expression::kInputs <= kMostOperands);
  Cursor inputs[Expression::kInputs];
  char* result;
  const Index result_pitch;

  INLINE Rows(const Instruction& instruction, char* const* bases)
      : result(row_of(instruction.result, bases, 0)), result_pitch(instruction.result.pitch) {
#pragma GCC unroll 8
    for (int index = 0; index < Expression::kInputs; ++index) {
      inputs[index] = {row_of(instruction.inputs[index], bases, 0), instruction.inputs[index].pitch, 0.f};
    }
  }

  // Whether all rows can be taken for one long one.
  INLINE bool gapless(Index width) {
    Cursor* next = inputs;
    return result_pitch == width * Index{sizeof(typename Expression::Result::Element)} &&
           Expression::gapless(next, width);
  }

  INLINE void enter() {
    Cursor* next = inputs;
    Expression::enter(next);
  }

  INLINE Floats at(Index column, int count) {
    Cursor* next = inputs;
    return Expression::at(next, column, count);
  }

  INLINE void write(Index column, int count) {
    Cursor* next = inputs;
    store<typename Expression::Result>(result, column, Expression::unrounded(next, column, count), count);
  }

  INLINE void report(float value) { std::memcpy(result, &value, sizeof value); }

  INLINE void advance() {
    result += result_pitch;
#pragma GCC unroll 8
    for (Cursor& input : inputs) input.row += input.pitch;
  }
};
