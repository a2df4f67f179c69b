// RMSNorm's gradients, rounded as autograd rounds them. It follows `rms_backward` in reference.py.
// backends/cuda_source.py puts the options in front.
//
// The weight's gradient is a sum of products down each column. Either the products are stored, for torch to
// sum, or (kSumsChains) each thread keeps one of torch's running sums, which column_sums.cu then merges.
#include "row_sum.cuh"

namespace {

struct Inputs {
  Packed<Input> x;
  Packed<Grad> grad;
};

inline Index chain_count() { return static_cast<Index>(gridDim.x) * kRowsPerBlock; }

// Calls take_product(step, column, product) along the row.
template <class TakeProduct>
void differentiate(const Arguments& arguments, const Assignment& assigned, TakeProduct take_product) {
  const Row row(arguments, assigned.number);
  const Span<Input> x(row, kInput);
  const Span<Grad> grad(row, kGrad);
  const Span<Weight> weight(row, kWeight);

  const auto inputs = tile<kResident>([&](int, int column) { return Inputs{x.load(column), grad.load(column)}; });
  if (const Index ahead = chain_count(); kSumsChains && threadIdx.x == 0 && assigned.number + ahead < arguments.rows) {
    x.prefetch(ahead), grad.prefetch(ahead);
  }
  const float rstd = rsqrtf(row.scalar(kVariance));
  const auto unit_grads = tile<kResident>([&](int step, int column) {
    const Floats incoming = inputs(step, column).grad.floats(), factor = weight.load(column).floats();
    return Packed<Unit>(kPresent<Weight> ? incoming * (kWeightOffset ? factor + 1.f : factor) : incoming);
  });
  if (assigned.stores) {
    for_each_vector([&](int step, int column) {
      const Inputs loaded = inputs(step, column);
      take_product(step, column, Packed<Product>(loaded.grad.floats() * round_to<Unit>(loaded.x.floats() * rstd)));
    });
  }

  const auto terms = [&](int step, int column) {
    return unit_grads(step, column).floats() * inputs(step, column).x.floats();
  };
  const float rstd_grad = row_sum(terms, assigned.number);
  const float variance_grad =
      row.has(kSlope) ? rstd_grad * row.scalar(kSlope) : -0.5f * rstd_grad * (rstd * rstd * rstd);
  const float square_grad = variance_grad * arguments.mean_factor;
  if (assigned.reports()) row.report(kVarianceGrad, variance_grad);
  if (!assigned.stores) return;

  const Span<Input> input_grad(row, kInputGrad), measured_grad(row, kMeasuredGrad);
  for_each_vector([&](int step, int column) {
    const Inputs loaded = inputs(step, column);
    const Floats scaled = unit_grads(step, column).floats_after(rstd_grad) * rstd;
    const Floats measured = square_grad * (2.f * loaded.x.floats_after(rstd_grad));
    if constexpr (kReturnsApart) measured_grad.store(column, Packed<Input>(measured));
    input_grad.store(column, Packed<Input>(kReturnsApart ? scaled : scaled + measured));
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads* kRowsPerBlock, kLeastBlocks)
    rms_backward(const Arguments arguments) {
  const Index first = first_row_of_block();
  wait_for_previous_kernel();
  if constexpr (kSumsChains) {
    Floats running[kSteps] = {};
    for (Index next = first; next < arguments.rows; next += chain_count()) {
      differentiate(arguments, Assignment(arguments, next),
                    [&](int step, int, Packed<Product> product) { running[step] = running[step] + product.floats(); });
      if constexpr (!kFoldsInRegisters && !kStaged) __syncthreads();  // the next row's fold uses the same memory
    }
    const Span<float32> partial_sums(arguments.data[kPartialSums] + (first + row_in_block()) * kWidth * sizeof(float));
    for_each_vector([&](int step, int column) { partial_sums.store(column, Packed<float32>(running[step])); });
  } else {
    const Assignment assigned(arguments, first);
    const Span<Product> products(Row(arguments, assigned.number), kProducts);
    differentiate(arguments, assigned, [&](int, int column, Packed<Product> product) {
      if constexpr (kStoresProducts) products.store(column, product);
    });
  }
}
