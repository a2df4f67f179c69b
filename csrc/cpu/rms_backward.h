// RMSNorm's gradients, rounded as autograd rounds them. It follows `rms_backward` in reference.py.

class RmsBackward : Workspace {
 public:
  using Workspace::Workspace;

  void run(Index number) {
    const Row row(arguments, number);
    const float* x = view(row, kInput, x_);
    const float* grad = view(row, kGrad, grad_);
    const float* weight = weight_.of(row);
    const float rstd = reciprocal_root(row.scalar(kVariance));
    float* const unit_grad = unit_grad_;

    with_type(options.unit, [&](auto type) INLINED {
      using Unit = decltype(type);
      fill(unit_grad, width, [=](Index column) INLINED { return Unit::round(at(grad, column) * at(weight, column)); });
      if (!row.has(kProducts)) return;
      write(row, kProducts, [=](Index column) INLINED { return at(grad, column) * Unit::round(at(x, column) * rstd); });
    });

    const float rstd_grad = eager::sum_of_products(width, unit_grad, x);
    const float variance_grad =
        row.has(kSlope) ? rstd_grad * row.scalar(kSlope) : -0.5f * rstd_grad * (rstd * rstd * rstd);
    row.report(kVarianceGrad, variance_grad);
    const float square_grad = variance_grad / width;
    const auto scaled = [=](Index column) INLINED { return at(unit_grad, column) * rstd; };
    const auto measured = [=](Index column) INLINED { return square_grad * (2.f * at(x, column)); };

    if (row.has(kMeasuredGrad)) {
      write(row, kInputGrad, scaled);
      write(row, kMeasuredGrad, measured);
    } else {
      write(row, kInputGrad, [=](Index column) INLINED { return scaled(column) + measured(column); });
    }
  }

 private:
  Parameter weight_{*this, kWeight, 1.f, options.weight_offset != 0};
  float* const x_ = take_row();
  float* const grad_ = take_row();
  float* const unit_grad_ = take_row();
};
