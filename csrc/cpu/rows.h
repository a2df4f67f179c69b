// Moves rows between tensors and a thread's scratch, where they are float32 and padded to whole vectors.
// A kernel makes several short passes over a row, which stays in the first-level cache.

INLINE float reciprocal_root(float value) { return 1.f / __builtin_sqrtf(value); }

template <class Function>
INLINE void fill(float* row, Index width, Function vector_at) {
  for (Index column = 0; column < width; column += kLanes) store<Float32>(row, column, vector_at(column));
}

class Workspace {
 public:
  const Options& options;
  const Arguments& arguments;
  const Index width;

  Workspace(const Job& job, float* scratch)
      : options(job.options),
        arguments(job.arguments),
        width(job.options.width),
        free_(scratch),
        staging_(take_row()) {}

  float* take_row() {
    float* row = free_;
    free_ += scratch_pitch(width);
    return row;
  }

  // Calls use(type, elements) with the operand's row, contiguous.
  template <class Use>
  INLINE void reading(const Row& row, int slot, Use use) const {
    const Format format = options.formats[slot];
    const Index size = bytes_of(format), stride = row.column_stride(slot);
    const char* elements = row.start(slot);
    if (stride != size) elements = copy_strided(reinterpret_cast<char*>(staging_), size, elements, stride, size);
    if (format == Format::int32) return use(Int32{}, elements);
    with_type(format, [&](auto type) INLINED { use(type, elements); });
  }

  void read(const Row& row, int slot, float* values) const {
    const Index columns = width;
    reading(row, slot, [=](auto type, const char* elements) INLINED {
      for_each_vector(columns, [=](Index column, int count) INLINED {
        store<Float32>(values, column, load<decltype(type)>(elements, column, count));
      });
    });
  }

  // Skips the copy where the row already is what scratch would hold.
  const float* view(const Row& row, int slot, float* values) const {
    if (options.formats[slot] == Format::float32 && row.column_stride(slot) == 4 && width % kLanes == 0) {
      return reinterpret_cast<const float*>(row.start(slot));
    }
    read(row, slot, values);
    return values;
  }

  template <class Type, class Function>
  INLINE void write_as(const Row& row, int slot, Function vector_at) const {
    const Index size = sizeof(typename Type::Element), stride = row.column_stride(slot);
    char* elements = stride == size ? row.start(slot) : reinterpret_cast<char*>(staging_);
    for_each_vector(width,
                    [=](Index column, int count) INLINED { store<Type>(elements, column, vector_at(column), count); });
    if (stride != size) copy_strided(row.start(slot), stride, elements, size, size);
  }

  template <class Function>
  INLINE void write(const Row& row, int slot, Function vector_at) const {
    with_type(options.formats[slot], [&](auto type) INLINED { write_as<decltype(type)>(row, slot, vector_at); });
  }

  // values = (first + the operand's row) rounded to `format`.
  void add(const float* first, const Row& row, int slot, Format format, float* values) const {
    const Index columns = width;
    reading(row, slot, [=](auto type, const char* elements) INLINED {
      with_type(format, [=](auto rounding) INLINED {
        for_each_vector(columns, [=](Index column, int count) INLINED {
          const Floats sum = at(first, column) + load<decltype(type)>(elements, column, count);
          store<Float32>(values, column, decltype(rounding)::round(sum));
        });
      });
    });
  }

  // values = input + residual, rounded to the sum's format. In one pass where the two are alike.
  void read_sum(const Row& row, float* values) const {
    const Index size = bytes_of(options.sum), columns = width;
    const auto plain = [&](Slot slot) {
      return options.formats[slot] == options.sum && row.column_stride(slot) == size;
    };
    if (!plain(kInput) || !plain(kResidual)) return add(view(row, kInput, values), row, kResidual, options.sum, values);
    const char *x = row.start(kInput), *residual = row.start(kResidual);
    with_type(options.sum, [=](auto type) INLINED {
      using Type = decltype(type);
      for_each_vector(columns, [=](Index column, int count) INLINED {
        store<Float32>(values, column, Type::round(load<Type>(x, column, count) + load<Type>(residual, column, count)));
      });
    });
  }

  void round(float* values, Format format) const {
    if (format == Format::float32) return;
    with_type(format, [&](auto type) INLINED {
      fill(values, width, [=](Index column) INLINED { return decltype(type)::round(at(values, column)); });
    });
  }

 private:
  char* copy_strided(char* to, Index to_stride, const char* from, Index from_stride, Index size) const {
    for (Index column = 0; column < width; ++column)
      std::memcpy(to + column * to_stride, from + column * from_stride, size);
    return to;
  }

  float* free_;
  float* const staging_;
};

// A weight or bias in float32. Converted once, unless rows differ in it, as those of a grouped norm do.
class Parameter {
 public:
  Parameter(Workspace& workspace, Slot slot, float if_absent, bool plus_one = false, Format rounding = Format::float32)
      : workspace_(workspace), slot_(slot), plus_one_(plus_one), rounding_(rounding), scratch_(workspace.take_row()) {
    if (!workspace.arguments.data[slot])
      fill(scratch_, workspace.width, [=](Index) INLINED { return splat(if_absent); });
  }

  const float* of(const Row& row) {
    if (!row.has(slot_) || row.start(slot_) == source_) return values_;
    source_ = row.start(slot_);
    const float* given = workspace_.view(row, slot_, scratch_);
    if (!plus_one_) return values_ = given;
    fill(scratch_, workspace_.width, [=](Index column) INLINED { return at(given, column) + 1.f; });
    workspace_.round(scratch_, rounding_);
    return values_ = scratch_;
  }

 private:
  const Workspace& workspace_;
  const Slot slot_;
  const bool plus_one_;
  const Format rounding_;
  float* const scratch_;
  const float* values_ = scratch_;
  const char* source_ = nullptr;
};
