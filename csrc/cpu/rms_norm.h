// Norms whose statistics are written out with `mean`: RMSNorm in all its forms, and Cohere's LayerNorm.
// It follows `evaluate` in reference.py step by step. The gate arrives activated: see backends/cpu.py.

class RmsNorm : Workspace {
 public:
  using Workspace::Workspace;

  void run(Index number) {
    const Row row(arguments, number);
    const float* values = combine(row);
    if (options.gating == Gating::before) values = multiply(values, view(row, kGate, other_));
    if (options.kind == Kind::centered) values = centre(values);

    float rstd = 1.f;
    if (options.kind != Kind::none) {
      const float squares = eager::sum_of_products(options.measured_width, values, values);
      const float variance = squares / options.measured_width + arguments.eps;
      row.report(kVariance, variance);
      rstd = reciprocal_root(variance);
    }

    const float* weight = weight_.of(row);
    with_type(options.unit, [&](auto unit) INLINED {
      const auto weighted = [=](Index column) INLINED {
        return decltype(unit)::round(at(values, column) * rstd) * at(weight, column);
      };
      if (options.gating != Gating::after && !options.quantised && !options.post) return write(row, kOutput, weighted);
      fill(values_, width, weighted);
      finish(row);
    });
  }

 private:
  // Returns what the norm reads, and stores the residual sum.
  const float* combine(const Row& row) {
    if (row.has(kResidual) && options.add == Add::rounded) {
      read_sum(row, values_);
      if (row.has(kSum)) write_values(row, kSum);
      return values_;
    }
    const float* x = view(row, kInput, values_);
    if (row.has(kBias)) {
      add(x, row, kBias, options.sum, values_);
      x = values_;
    }
    const float scale = options.add == Add::scaled_input && row.has(kRowScale) ? arguments.scale * row.scalar(kRowScale)
                                                                               : arguments.scale;
    if (options.add == Add::scaled_input) {
      fill(values_, width, [=](Index column) INLINED { return at(x, column) * scale; });
      x = values_;
    }
    if (!row.has(kResidual)) return x;

    const bool stores_sum = row.has(kSum) && !options.post;
    if (options.add == Add::scaled_input) {
      add(x, row, kResidual, Format::float32, values_);
      if (stores_sum) write_values(row, kSum);
      return values_;
    }
    float* const scaled = other_;
    read(row, kResidual, scaled);
    fill(scaled, width, [=](Index column) INLINED { return at(scaled, column) * scale; });
    fill(third_, width, [=](Index column) INLINED { return at(x, column) + at(scaled, column); });
    if (stores_sum) {
      round(scaled, options.sum);
      write(row, kSum, [=](Index column) INLINED { return at(x, column) + at(scaled, column); });
    }
    return third_;
  }

  const float* multiply(const float* a, const float* b) {
    fill(values_, width, [=](Index column) INLINED { return at(a, column) * at(b, column); });
    return values_;
  }

  const float* centre(const float* values) {
    const float mean = eager::row_sum(width, values) / width;
    fill(values_, width, [=](Index column) INLINED { return at(values, column) - mean; });
    return values_;
  }

  // The rarer ways from the weighted row, in values_, to the output.
  void finish(const Row& row) {
    if (options.gating == Gating::after) {
      round(values_, options.product);
      multiply(values_, view(row, kGate, other_));
    }
    if (options.formats[kOutput] == Format::int8) return quantise<Int8>(row);
    if (options.formats[kOutput] == Format::float8_e4m3fn) return quantise<Float8>(row);
    write_values(row, kOutput);
    if (options.post && row.has(kSum)) write_values(row, kSum);
  }

  void write_values(const Row& row, Slot slot) const {
    write(row, slot, [values = values_](Index column) INLINED { return at(values, column); });
  }

  template <class Type>
  void quantise(const Row& row) const {
    float scale = 1.f;
    if (row.has(kFoundScale)) {
      constexpr float kSmallestNormal = 0x1p-126f;
      scale = largest_magnitude() / Type::kLargest;
      if (scale < kSmallestNormal) scale = kSmallestNormal;
      row.report(kFoundScale, scale);
    } else if (row.has(kRowScale) && options.add != Add::scaled_input) {
      scale = row.scalar(kRowScale);
    }
    write_as<Type>(row, kOutput, [=, values = values_](Index column) INLINED { return at(values, column) / scale; });
  }

  // The bits of a magnitude sort as the magnitudes do, with NaN above all: it spreads, as in `amax`.
  float largest_magnitude() const {
    Ints largest = {};
    for_each_vector(width, [&](Index column, int count) INLINED {
      const Ints size = (Ints)magnitude(load<Float32>(values_, column, count));
      largest = select(size > largest, size, largest);
    });
    for (int lane = 1; lane < kLanes; ++lane) largest[0] = largest[lane] > largest[0] ? largest[lane] : largest[0];
    return ((Floats)largest)[0];
  }

  Parameter weight_{*this, kWeight, 1.f, options.weight_offset != 0};
  float* const values_ = take_row();
  float* const other_ = take_row();
  float* const third_ = take_row();
};
