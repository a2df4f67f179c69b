// F.layer_norm, with an optional residual add in front.

class LayerNorm : Workspace {
 public:
  static constexpr int kBatch = 4;
  using Workspace::Workspace;

  template <int Rows>
  void run(Index first) {
    const float* values[Rows];
    float means[Rows], variances[Rows];
    for (int index = 0; index < Rows; ++index) values[index] = combine(Row(arguments, first + index), values_[index]);
    eager::row_moments<Rows>(values, width, format_, means, variances);
    for (int index = 0; index < Rows; ++index) {
      normalise(Row(arguments, first + index), values[index], means[index],
                reciprocal_root(variances[index] + arguments.eps));
    }
  }

 private:
  const float* combine(const Row& row, float* values) const {
    if (!row.has(kResidual)) return view(row, kInput, values);
    read_sum(row, values);
    if (row.has(kSum)) write(row, kSum, [=](Index column) INLINED { return at(values, column); });
    return values;
  }

  void normalise(const Row& row, const float* values, float mean, float rstd) {
    row.report(kMean, mean);
    row.report(kRstd, rstd);
    const float *weight = weight_.of(row), *bias = bias_.of(row);
    if (format_ != Format::float32) {
      const Floats scale = splat(rstd), shift = splat(-rstd * mean);
      write(row, kOutput, [=](Index column) INLINED {
        return multiply_add(multiply_add(at(values, column), scale, shift), at(weight, column), at(bias, column));
      });
    } else {
      write(row, kOutput, [=](Index column) INLINED {
        return multiply_add((at(values, column) - mean) * rstd, at(weight, column), at(bias, column));
      });
    }
  }

  // Torch has one kernel for float32 and another, with other arithmetic, for the half-precision formats.
  const Format format_ = options.float32_moments ? Format::float32 : options.sum;
  Parameter weight_{*this, kWeight, 1.f, options.weight_offset != 0, options.formats[kWeight]};
  Parameter bias_{*this, kBias, 0.f};
  float* const values_[kBatch] = {take_row(), take_row(), take_row(), take_row()};
};
