// The sum of a row's terms, in the order of eager PyTorch's `sum` and `mean` (docs/numerics.md).

// Four running sums take the terms in turn. Every 16 rounds they carry into the next level, like a counter.
template <class Value, class TermAt>
INLINE Value cascade_sum(Index count, TermAt term_at) {
  constexpr int kChains = 4, kLevels = 4, kCarryBits = 4;
  Value running[kChains] = {}, carried[kLevels - 1][kChains] = {};
  const Index rounds = count / kChains;
  for (Index round = 1; round <= rounds; ++round) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) running[chain] += term_at((round - 1) * kChains + chain);
    if (round % (1 << kCarryBits)) continue;
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      carried[0][chain] += running[chain];
      running[chain] = Value{};
      for (int level = 1; level < kLevels - 1 && round % (1 << kCarryBits * (level + 1)) == 0; ++level) {
        carried[level][chain] += carried[level - 1][chain];
        carried[level - 1][chain] = Value{};
      }
    }
  }
#pragma GCC unroll 4
  for (int chain = 0; chain < kChains; ++chain) {
    running[chain] = running[chain] + carried[0][chain] + carried[1][chain] + carried[2][chain];
  }
  for (Index index = rounds * kChains; index < count; ++index) running[0] += term_at(index);
  return running[0] + running[1] + running[2] + running[3];
}

// terms_at(column, count) gives a vector of terms.
template <class TermsAt>
INLINE float sum_terms(Index width, TermsAt terms_at) {
  const Index vectors = width / kLanes;
  const Floats tail = width % kLanes ? terms_at(vectors * kLanes, width % kLanes) : Floats{};
  if (vectors == 0) return cascade_sum<float>(width, [&](Index lane) INLINED { return tail[lane]; });

  const Floats lanes =
      cascade_sum<Floats>(vectors, [&](Index vector) INLINED { return terms_at(vector * kLanes, kLanes); });
  float total = 0.f;
  for (int lane = 0; lane < width % kLanes; ++lane) total += tail[lane];
  for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane];
  return total;
}

template <bool Divided, class Terms>
struct RowSum {
  static constexpr Text kText = Text(Divided ? "mean" : "sum") + ":float32(" + Terms::kText + ")";

  static void run(const Instruction& instruction, char* const* bases, Index rows) {
    const Index width = instruction.width;
    Rows<Terms> row(instruction, bases);
    for (; rows; --rows, row.advance()) {
      row.enter();
      const float sum = sum_terms(width, [&](Index column, int count) INLINED { return row.at(column, count); });
      row.report(Divided ? sum / width : sum);
    }
  }
};

template <class Terms>
using Sum = RowSum<false, Terms>;
template <class Terms>
using Mean = RowSum<true, Terms>;
