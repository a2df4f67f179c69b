// Several copies of bytes in one launch. It is the first and the last node of each replayed CUDA graph.

constexpr int kMaxCopies = 32;

// Packed by replay/cuda/copies.py.
struct Arguments {
  const char* sources[kMaxCopies];
  char* targets[kMaxCopies];
  long long bytes[kMaxCopies];
};

template <class Piece>
void copy(const char* source, char* target, long long bytes) {
  const long long first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
  for (long long at = first; at < bytes / sizeof(Piece); at += step) {
    reinterpret_cast<Piece*>(target)[at] = reinterpret_cast<const Piece*>(source)[at];
  }
}

// Each row of blocks makes one copy.
extern "C" __global__ void copies(const __grid_constant__ Arguments arguments) {
  const char* source = arguments.sources[blockIdx.y];
  char* target = arguments.targets[blockIdx.y];
  const long long bytes = arguments.bytes[blockIdx.y];
  const auto low_bits = reinterpret_cast<size_t>(source) | reinterpret_cast<size_t>(target) | bytes;
  if (low_bits % sizeof(int4) == 0) {
    copy<int4>(source, target, bytes);
  } else {
    copy<char>(source, target, bytes);
  }
}
