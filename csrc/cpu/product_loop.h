// One thread's share of a matrix product, a panel of outputs at a time. It reads the weight as it lies.

#define EACH(index, count) _Pragma("GCC unroll 24") for (int index = 0; index < (count); ++index)
#define NOT_INLINED __attribute__((noinline))

constexpr Index kPanel = 2 * kLanes;

INLINE Floats& vector_at(float* values) { return *reinterpret_cast<Floats*>(values); }
INLINE Floats vector_at(const float* values) { return *reinterpret_cast<const Floats*>(values); }

struct Panel {
  const char *weight, *bias;  // from its first output on
  float* totals;              // [rows, kPanel], with room for each of its sums after that
};

template <class Type>
INLINE void add_bias(const Product& product, const Panel& panel, float* to) {
  for (Index at = 0; panel.bias && at < 2 * product.rows; ++at) {
    vector_at(to + at * kLanes) += load<Type>(panel.bias, at % 2 * kLanes);
  }
}

// Calls visit(first, count) for blocks of at most `Most` rows, with the count as a constant.
template <int Most, class Visit>
INLINE void for_row_blocks(Index rows, Visit visit, Index first = 0) {
  for (; first + Most <= rows; first += Most) visit(first, std::integral_constant<int, Most>{});
  if constexpr (Most > 1) {
    if (first < rows) for_row_blocks<(Most > 6 ? Most - 2 : Most - 1)>(rows, visit, first);
  }
}

#include "dot_panel.h"
#include "row_panel.h"
#include "tile_panel.h"

// Into float32, and in the layout that the panels take.
template <class Type>
void widen_input(const Product& product, const char* input, bool in_tiles, float* to) {
  for (Index row = 0; row < product.rows; ++row) {
    for (Index column = 0; column < product.width; column += kLanes) {
      const Index in_tile = column % kTile, at = row * product.width + column;
      const Floats values = load<Type>(input, at);
      float* place = to + (in_tiles ? (column - in_tile) * product.rows + row * kTile + in_tile : at);
      vector_at(place) = values;
      if (product.swaps_pairs) EACH(lane, kLanes) place[lane] = values[lane ^ 1];
    }
  }
}

// Any comparison raises the processor's flag for a subnormal operand.
NOT_INLINED inline void compare_each(const float* values, Index count) {
  Ints is_zero = {};
  for (Index at = 0; at < count; at += kLanes) is_zero |= vector_at(values + at) == 0;
  asm volatile("" : : "m"(is_zero));
}

// Writes `count` of a panel's outputs, from its `first` on.
template <class Type>
INLINE void write_panel(const Product& product, const Panel& panel, Index first, Index count, char* result) {
  constexpr Index kSize = sizeof(typename Type::Element);
  for (Index row = 0; row < product.rows; ++row, result += product.outputs * kSize) {
    char encoded[kPanel * kSize];
    EACH(half, 2) store<Type>(encoded, half * kLanes, vector_at(panel.totals + row * kPanel + half * kLanes));
    if (count == kPanel) {
      std::memcpy(result, encoded, sizeof encoded);
    } else {
      std::memcpy(result, encoded + first * kSize, count * kSize);
    }
  }
}

// Null if the order needs tiles.
template <class Type>
auto dot_loop(const Product& product) -> void (*)(const Product&, const float*, const Panel&) {
  if (fits_dots(product)) return is_one_row_of(product, kMostSums) ? wide_row_panel<Type> : dot_panel<Type>;
  const bool is_narrow = product.format == kFloat32 && !product.is_fused && product.head % 4 == 0;
  return is_narrow && is_one_row_of(product, 4) ? narrow_row_panel : nullptr;
}

// What torch does with subnormals depends on the library, the instruction and each thread's mode. So we give up on any.
template <class Type>
bool multiply_as(const Product& product, const ProductOperands& operands, Index first, Index last, float* scratch) {
  constexpr Index kSize = sizeof(typename Type::Element);
  const auto by_dots = dot_loop<Type>(product);
  widen_input<Type>(product, operands.input, !by_dots, scratch);
  // The last panel overlaps the one before it, if it would otherwise be short.
  const auto overlap = [&](Index at) INLINED { return at + kPanel > last ? at + kPanel - last : 0; };
  while (first < last) {
    Panel panels[kLargestGroup], *end = panels;
    for (Index at = first; at < last && end < panels + group_size(product); at += kPanel, ++end) {
      const Index offset = (at - overlap(at)) * kSize;
      end->weight = operands.weight + offset * (product.is_transposed ? 1 : product.width);
      end->bias = operands.bias ? operands.bias + offset : nullptr;
      end->totals = scratch + product.rows * product.width + (end - panels) * panel_size(product);
    }
    by_dots ? by_dots(product, scratch, *panels) : tile_panels<Type>(product, scratch, panels, end);
    for (const Panel* panel = panels; panel < end; ++panel) compare_each(panel->totals, product.rows * kPanel);
    if (_mm_getcsr() & (_MM_EXCEPT_DENORM | _MM_EXCEPT_UNDERFLOW)) return false;

    for (const Panel* panel = panels; panel < end; ++panel, first += kPanel) {
      write_panel<Type>(product, *panel, overlap(first), kPanel - overlap(first), operands.result + first * kSize);
    }
    if (std::is_same_v<Type, Float16>) _mm_setcsr(_MM_MASK_MASK);  // its own subnormals are in no doubt
  }
  return true;
}

bool multiply(const Product& product, const ProductOperands& operands, Index first, Index last, float* scratch) {
  const unsigned mode = _mm_getcsr();
  if (mode & _MM_ROUND_MASK) return false;
  _mm_setcsr(_MM_MASK_MASK);  // no flag is raised, and nothing is flushed
  const auto loop = product.format == kFloat32    ? multiply_as<Float32>
                    : product.format == kBFloat16 ? multiply_as<BFloat16>
                                                  : multiply_as<Float16>;
  const bool done = loop(product, operands, first, last, scratch);
  _mm_setcsr(mode);
  return done;
}
