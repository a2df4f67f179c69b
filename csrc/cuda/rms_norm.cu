// Norms whose statistics are written out with `mean`: RMSNorm in all its forms, and Cohere's LayerNorm.
// It follows `evaluate` in reference.py step by step. backends/cuda_source.py puts the options in front.
#include "quantise.cuh"
#include "row_sum.cuh"

namespace {

struct Inputs {
  Packed<Input> x;
  Packed<Residual> residual;
  Packed<Bias> bias;
};

Floats activate(Floats gate) {
  return Floats::from([&](int i) {
    const float numerator = kActivation == Activation::silu ? gate.at[i] : 1.f;
    return numerator / (1.f + expf(-gate.at[i]));
  });
}

// The two sides of the residual add.
struct Addends {
  Floats x, residual;

  Addends(const Inputs& inputs, float scale) : x(inputs.x.floats()), residual(inputs.residual.floats()) {
    if constexpr (kPresent<Bias>) x = round_to<Sum>(x + inputs.bias.floats());
    if constexpr (kAdd == Add::scaled_input) x = x * scale;
    if constexpr (kAdd == Add::scaled_residual) residual = residual * scale;
  }

  Floats to_normalise() const { return kPresent<Residual> ? x + residual : x; }

  Packed<Sum> to_store() const {
    return Packed<Sum>(x + (kAdd == Add::scaled_residual ? round_to<Sum>(residual) : residual));
  }
};

// Templates, so that the branches for formats with no such member are never compiled.
template <class Format, class Weighted>
float output_scale(const Row& row, const Assignment& assigned, Weighted weighted, float row_scale) {
  if constexpr (kFindsScale) {
    const float scale = fitting_scale<Format>(weighted);
    if (assigned.reports()) row.report(kFoundScale, scale);
    return scale;
  } else {
    return kDividesOutput ? row_scale : 1.f;
  }
}

template <class Format>
Packed<Held> hold(const Packed<Format>& x, Floats value) {
  constexpr bool kUnchanged =
      !kPresent<Residual> && !kPresent<Bias> && kAdd == Add::rounded && kGating != Gating::before;
  if constexpr (kUnchanged) {
    return x;
  } else {
    return Packed<Held>(value);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads* kRowsPerBlock, kLeastBlocks)
    rms_norm(const Arguments arguments) {
  const Assignment assigned(arguments, first_row_of_block());
  const Row row(arguments, assigned.number);
  const Span<Input> x(row, kInput);
  const Span<Residual> residual(row, kResidual);
  const Span<Gate> gate(row, kGate);
  const Span<Weight> weight(row, kWeight);
  const Span<Bias> bias(row, kBias);
  const Span<Output> output(row, kOutput);
  const Span<Sum> sum(row, kSum);
  const bool stores_sum = kPresent<Residual> && assigned.stores && row.has(kSum);
  wait_for_previous_kernel();

  const auto inputs = tile<kResident>(
      [&](int, int column) { return Inputs{x.load(column), residual.load(column), bias.load(column)}; });
  const auto gates = tile<kResident>([&](int, int column) { return gate.load(column); });
  const auto weights = tile<kEarlyWeights>([&](int, int column) { return weight.load(column); });
  // Loaded with the row: where the output needs it, the whole block would wait for memory a second time.
  const float row_scale = kScalesEachRow || kDividesOutput ? row.scalar(kRowScale) : 1.f;
  const float scale = kScalesEachRow ? arguments.scale * row_scale : arguments.scale;

  const auto held = tile<kResident>([&](int step, int column) {
    const Inputs loaded = inputs(step, column);
    Floats value = Addends(loaded, scale).to_normalise();
    if constexpr (kGating == Gating::before) value = value * activate(gates(step, column).floats());
    return hold(loaded.x, value);
  });
  const auto store_sum = [&](int step, int column) {
    if (stores_sum && !kPost) sum.store(column, Addends(inputs(step, column), scale).to_store());
  };
  // A row that is read again may be the very memory that receives the sum.
  if constexpr (kResident) for_each_vector(store_sum);

  float mean = 0.f, rstd = 1.f;
  const auto centred = [&](Floats value) { return kKind == Kind::centered ? value - mean : value; };
  if constexpr (kKind == Kind::centered) {
    const auto values = [&](int step, int column) { return held(step, column).floats(); };
    mean = row_sum(values, assigned.number) * arguments.mean_factor;
  }
  if constexpr (kKind != Kind::none) {
    const auto squares = [&](int step, int column) {
      const Floats value = centred(held(step, column).floats());
      return value * value;
    };
    const float variance = row_sum(squares, assigned.number) * arguments.mean_factor + arguments.eps;
    rstd = rsqrtf(variance);
    if (assigned.reports()) row.report(kVariance, variance);
  }

  constexpr bool kKeepsWeighted = kResident && kFindsScale;
  const auto weighted = tile<kKeepsWeighted>([&](int step, int column) {
    Floats value = round_to<Unit>(centred(held(step, column).floats_after(rstd)) * rstd);
    if constexpr (kPresent<Weight>) {
      const Floats factor = weights(step, column).floats();
      value = value * (kWeightOffset ? factor + 1.f : factor);
    }
    if constexpr (kGating == Gating::after) value = round_to<Product>(value) * activate(gates(step, column).floats());
    return value;
  });
  const Divisor divisor(output_scale<Output>(row, assigned, weighted, row_scale));
  if (!assigned.stores) return;

  const auto finish = [&](auto divide) {
    const auto result = [&](int step, int column) { return Packed<Output>(divide(weighted(step, column))); };
    for_each_result(result, [&](int step, int column, Packed<Output> vector) {
      if constexpr (!kResident) store_sum(step, column);
      if (kPost && stores_sum) Span<Output>(row, kSum).store(column, vector);
      output.store(column, vector);
    });
  };
  if constexpr (!kFindsScale && !kDividesOutput) {
    finish([](Floats values) { return values; });
  } else if (divisor.is_moderate()) {
    finish([&](Floats values) { return divisor.divide_quickly(values); });
  } else {
    finish([&](Floats values) { return divisor.divide(values); });
  }
}
