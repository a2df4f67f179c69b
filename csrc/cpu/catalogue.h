// Which loops are built. Python covers a program with those that it finds here.

template <class... Loops>
void list(Catalogue& catalogue) {
  (catalogue.add(Loops::kText.letters, Loops::run), ...);
}

template <class... Expressions>
void list_maps(Catalogue& catalogue) {
  list<Map<Expressions>...>(catalogue);
}

using F = Float32;
using Wide = In<Float32>;

// Each operation in float32, and the casts to and from it. With these and the statistics, any program runs.
void list_necessary(Catalogue& catalogue) {
  using std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t;
  list<Copy<uint8_t, uint16_t>, Copy<uint16_t, uint32_t>, Copy<uint32_t, uint64_t>>(catalogue);
  list<Interleave<uint16_t>, Interleave<uint32_t>, LookUp, LargestMagnitude>(catalogue);
  list_maps<Cast<F, Single>, Cast<F, In<Int32>>, Cast<F, In<Float16>>, Cast<F, In<BFloat16>>>(catalogue);
  list_maps<Cast<Float16, Wide>, Cast<BFloat16, Wide>, Cast<Int8, Wide>, Cast<Float8, Wide>>(catalogue);
  list_maps<Neg<F, Wide>, Abs<F, Wide>, Square<F, Wide>, Rsqrt<F, Wide>>(catalogue);
  list_maps<Add<F, Wide, Wide>, Sub<F, Wide, Wide>, Mul<F, Wide, Wide>, Div<F, Wide, Wide>>(catalogue);
  list_maps<Less<F, Wide, Wide>, LessEqual<F, Wide, Wide>, Equal<F, Wide, Wide>>(catalogue);
  list_maps<ClampMin<F, Wide, Wide>, ClampMax<F, Wide, Wide>>(catalogue);
  list_maps<Where<F, Wide, Wide, Wide>, MultiplyAdd<F, Wide, Wide, Wide>>(catalogue);
}

template <class T>
void list_statistics(Catalogue& catalogue) {
  using eager::In, eager::Mul, eager::Square, eager::Sum, eager::Mean;
  using F = eager::Float32;
  list<eager::LayerMoments<T>, Sum<In<F>>, Mean<In<T>>, Mean<Square<F, In<T>>>>(catalogue);
  list<Sum<Mul<F, In<T>, In<T>>>, Sum<Mul<F, In<F>, In<T>>>>(catalogue);
}

// The rest only save passes over a row, in shapes that models often have. Each costs build time, and no other code.
template <class T>
void list_fused(Catalogue& catalogue) {
  using X = In<T>;
  using Scaled = Mul<F, X, Single>;
  using Product = Mul<T, X, X>;

  // One operation, without casts around it.
  list_maps<Neg<T, X>, Square<T, X>, ClampMin<T, X, Single>, ClampMax<T, X, Single>>(catalogue);
  list_maps<Add<T, X, X>, Sub<T, X, X>, Product, Add<T, X, Single>, Mul<T, X, Single>>(catalogue);
  list_maps<Add<F, X, Single>, Sub<F, X, Single>, Scaled, Add<F, X, Wide>, Mul<F, X, Wide>, Mul<F, X, X>>(catalogue);

  // A row times one value, and then times another row.
  list_maps<Mul<T, Mul<T, X, Single>, X>, Mul<T, Scaled, X>, Mul<T, Scaled, Wide>, Mul<F, Scaled, X>>(catalogue);
  list_maps<Mul<T, Mul<T, Wide, Single>, X>, Mul<T, Mul<F, Wide, Single>, X>>(catalogue);

  // Sums of scaled rows.
  using Twice = Mul<F, Scaled, Single>;
  list_maps<Add<T, X, Mul<T, X, Single>>, Add<F, X, Scaled>, Mul<T, Scaled, Single>>(catalogue);
  list_maps<Add<T, Scaled, Twice>, Add<T, Mul<F, Wide, Single>, Twice>>(catalogue);

  // Sums of two products.
  list_maps<Add<T, Product, Product>, Add<T, Product, Mul<T, Neg<T, X>, X>>, Sub<T, Product, Product>>(catalogue);
  list_maps<Add<T, Product, Add<T, Product, Single>>, Add<T, Product, Add<T, Neg<T, Product>, Single>>>(catalogue);

  // The square of what is above a bound.
  using Rectified = Square<T, ClampMin<T, X, Single>>;
  list_maps<Rectified, Mul<T, Rectified, X>>(catalogue);

  // A shifted and scaled row, times a row, plus a row.
  using Standardised =
      std::conditional_t<std::is_same_v<T, F>, Mul<F, Sub<F, X, Single>, Single>, MultiplyAdd<F, X, Single, Single>>;
  list_maps<MultiplyAdd<T, Standardised, X, X>, MultiplyAdd<T, Standardised, Wide, Wide>>(catalogue);
}

void list_loops(Catalogue& catalogue) {
  list_necessary(catalogue);
  list_statistics<eager::Float32>(catalogue);
  list_statistics<eager::Float16>(catalogue);
  list_statistics<eager::BFloat16>(catalogue);
  list_fused<Float32>(catalogue);
  list_fused<Float16>(catalogue);
  list_fused<BFloat16>(catalogue);
  list_maps<Rsqrt<F, Add<F, Wide, Single>>, Mul<F, In<Int32>, Single>>(catalogue);
  list_maps<Div<F, Wide, Single>, Div<Int8, Wide, Single>, Div<Float8, Wide, Single>>(catalogue);
}
