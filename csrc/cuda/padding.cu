// Copies attention's inputs into tensors that reach to a bucket's end. In a decoding step it is the cache's `cat` too.
//
// A tensor is (batch, heads, rows, width), and moves in pieces of 16 bytes. Its strides count pieces too.
#include "overlap.cuh"

using Word = long long;

// What changes from one step to the next. A graph reads it from memory. Packed by replay/attention/padding.py.
struct Sources {
  const int4* old[2];  // keys and values
  int4* joined[2];     // with the new rows, contiguous. Null outside a decoding step.
  const char* mask;    // or null
  Word old_strides[2][3];
  Word mask_strides[4];  // in elements
  Word length;           // of the keys, with the new rows
};

struct Rows {
  const int4* data;
  Word strides[3];
};

enum Lengths : Word { kNone, kFromBooleans, kFromBias, kForFlash };  // what tells attention where the keys end

struct Arguments {
  Sources given;
  const Sources* in_memory;  // if not null, it stands for `given`
  Rows others[3];            // the new keys and values, and the queries if those are padded too
  int4* padded[3];
  void* lengths;
  Word batch, heads, repeats, query_heads, width, added, end, rows_outside_heads;
  Lengths form;
  Word bias_sizes[3], element_bytes, hidden_score, minus_infinity;  // the last two as bits
};

constexpr int kValues = 1, kQueries = 2, kParts = 4;

inline int4 piece(const int4* data, const Word* strides, int batch, int head, int row, int column) {
  return data[batch * strides[0] + head * strides[1] + row * strides[2] + column];
}

// Padded keys repeat the last, so that their scores are NaN only if a real one is. Padded values are zero.
inline void pad(const Arguments& a, const Sources& sources, int part, unsigned first, unsigned step) {
  const unsigned heads = part == kQueries ? a.query_heads : a.heads, repeats = part == kQueries ? 1 : a.repeats;
  const unsigned width = a.width, end = a.end, length = sources.length, count = a.batch * heads * end * width;
  const unsigned old_rows = part == kQueries ? 0 : length - a.added;
  const Rows& other = a.others[part];
  for (unsigned at = first; at < count; at += step) {
    const unsigned column = at % width, row = at / width % end;
    const unsigned head = at / width / end % heads, batch = at / width / end / heads;
    const unsigned from = row < length ? row : length - 1;
    int4 found = {};
    if (row < length || part != kValues) {
      found = from < old_rows ? piece(sources.old[part], sources.old_strides[part], batch, head, from, column)
                              : piece(other.data, other.strides, batch, head, from - old_rows, column);
    }
    if (row < length && part != kQueries && sources.joined[part]) {
      sources.joined[part][((batch * heads + head) * length + row) * width + column] = found;
    }
    for (unsigned copy = head * repeats; copy < (head + 1) * repeats; ++copy) {
      const unsigned place = a.rows_outside_heads ? row * heads * repeats + copy : copy * end + row;
      a.padded[part][(batch * heads * repeats * end + place) * width + column] = found;
    }
  }
}

// The mask as attention adds it to the scores, with the padded keys hidden. Rows of padded queries repeat the last.
template <class Element>
void write_bias(const Arguments& a, const Sources& sources, unsigned first, unsigned step) {
  const unsigned end = a.end, rows = a.bias_sizes[2], heads = a.bias_sizes[1], length = sources.length;
  const Word* strides = sources.mask_strides;
  for (unsigned at = first; at < a.bias_sizes[0] * heads * rows * end; at += step) {
    const unsigned key = at % end, row = a.padded[kQueries] && at / end % rows >= length ? length - 1 : at / end % rows;
    const unsigned head = at / end / rows % heads, batch = at / end / rows / heads;
    const Word from = batch * strides[0] + head * strides[1] + row * strides[2] + key * strides[3];
    Element bias = 0;
    if (key >= length) {
      bias = a.minus_infinity;
    } else if (a.form == kFromBias) {
      bias = reinterpret_cast<const Element*>(sources.mask)[from];
    } else if (sources.mask && !sources.mask[from]) {
      bias = a.hidden_score;
    }
    static_cast<Element*>(a.lengths)[at] = bias;
  }
}

// Three rows: where each sequence's queries start, where its keys start, and how many of those count.
inline void write_flash_lengths(const Arguments& a, const Sources& sources, unsigned first, unsigned step) {
  for (unsigned at = first; at < 3 * (a.batch + 1); at += step) {
    const unsigned row = at / (a.batch + 1), sequence = at % (a.batch + 1);
    static_cast<int*>(a.lengths)[at] = row == 0 ? sequence : row == 1 ? sequence * a.end : sources.length;
  }
}

// The blocks take turns at the keys, the values, the queries and the lengths.
extern "C" __global__ void padding(const __grid_constant__ Arguments a) {
  wait_for_previous_kernel();
  const Sources& sources = a.in_memory ? *a.in_memory : a.given;
  const unsigned part = blockIdx.x % kParts;
  const unsigned first = blockIdx.x / kParts * blockDim.x + threadIdx.x, step = gridDim.x / kParts * blockDim.x;
  if (part <= kQueries) {
    if (a.padded[part]) pad(a, sources, part, first, step);
  } else if (a.form == kForFlash) {
    write_flash_lengths(a, sources, first, step);
  } else if (a.form != kNone) {
    a.element_bytes == 2 ? write_bias<short>(a, sources, first, step) : write_bias<int>(a, sources, first, step);
  }
}
