// Norms that torch runs as one kernel of its own, F.layer_norm and F.rms_norm, with an optional residual add
// in front. backends/cuda_source.py puts the options in front.
#include "moments.cuh"

namespace {

struct Inputs {
  Packed<Input> x;
  Packed<Residual> residual;
};

struct Parameters {
  Packed<Weight> weight;
  Packed<Bias> bias;
};

template <class Format>
Packed<Sum> add(const Packed<Format>& x, const Packed<Residual>& residual) {
  if constexpr (kPresent<Residual>) {
    return Packed<Sum>(x.floats() + residual.floats());
  } else {
    return x;
  }
}

Floats affine(Floats unit, const Parameters& parameters) {
  if constexpr (!kPresent<Weight>) return unit;
  Floats weight = parameters.weight.floats();
  if constexpr (kWeightOffset) weight = round_to<Weight>(weight + 1.f);
  return kPresent<Bias> ? multiply_add(weight, unit, parameters.bias.floats()) : weight * unit;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads* kRowsPerBlock, kLeastBlocks)
    layer_norm(const Arguments arguments) {
  const Assignment assigned(arguments, first_row_of_block());
  const Row row(arguments, assigned.number);
  const Span<Input> x(row, kInput);
  const Span<Residual> residual(row, kResidual);
  const Span<Weight> weight(row, kWeight);
  const Span<Bias> bias(row, kBias);
  const Span<Output> output(row, kOutput);
  const Span<Sum> sum(row, kSum);
  wait_for_previous_kernel();

  const auto inputs = tile<kResident>([&](int, int column) { return Inputs{x.load(column), residual.load(column)}; });
  if (kPrefetchRows && threadIdx.x == 0 && assigned.number + kPrefetchRows < arguments.rows) x.prefetch(kPrefetchRows);
  const auto parameters =
      tile<kEarlyWeights>([&](int, int column) { return Parameters{weight.load(column), bias.load(column)}; });
  const auto held = tile<kResident>([&](int step, int column) {
    const Inputs loaded = inputs(step, column);
    return add(loaded.x, loaded.residual);
  });
  if (kPresent<Residual> && assigned.stores && row.has(kSum)) {
    for_each_vector([&](int step, int column) { sum.store(column, held(step, column)); });
  }

  const auto values = [&](int step, int column) { return held(step, column).floats(); };
  const Statistics statistics = row_statistics(values);
  const float rstd = rsqrtf(statistics.variance + arguments.eps);
  if (!assigned.stores) return;

  const auto result = [&](int step, int column) {
    const Floats unit = (held(step, column).floats_after(rstd) - statistics.mean) * rstd;
    return Packed<Output>(affine(unit, parameters(step, column)));
  };
  for_each_result(result, [&](int, int column, Packed<Output> vector) { output.store(column, vector); });
  if (assigned.reports()) {
    row.report(kMean, statistics.mean);
    row.report(kRstd, rstd);
  }
}
