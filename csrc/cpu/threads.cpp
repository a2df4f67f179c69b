// Spreads a job's rows over OpenMP threads. These are torch's own: both link the same runtime.
#include "threads.h"

#include <algorithm>
#include <cstdint>
#include <new>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace {

bool run_share(const Job& job, Index first, Index last) {
  constexpr std::uintptr_t kCacheLine = 64;
  thread_local std::vector<float> scratch;
  const std::size_t size = kScratchRows * scratch_pitch(job.options.width) + kCacheLine;
  try {
    if (scratch.size() < size) scratch.resize(size);
  } catch (const std::bad_alloc&) {
    return false;
  }
  const auto address = reinterpret_cast<std::uintptr_t>(scratch.data());
  float* aligned = reinterpret_cast<float*>((address + kCacheLine - 1) / kCacheLine * kCacheLine);
  auto run_rows = baseline::run_rows;
#if defined(__x86_64__)
  if (job.options.instructions == Instructions::avx2) run_rows = avx2::run_rows;
  if (job.options.instructions == Instructions::avx512) run_rows = avx512::run_rows;
#endif
  run_rows(job, first, last, aligned);
  return true;
}

}  // namespace

Index useful_threads(const Job& job) {
  constexpr Index kValuesPerThread = 16384;  // a few microseconds: about what waking a thread costs
  return std::clamp<Index>(job.arguments.rows * job.options.width / kValuesPerThread, 1, job.arguments.rows);
}

bool run_job(const Job& job, int threads) {
  const Index rows = job.arguments.rows;
#if defined(_OPENMP)
  if (threads > 1) {
    bool done = true;
    // Always torch's full team, with idle members if need be: OpenMP ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads) reduction(&& : done)
    {
      const Index shares = std::min<Index>(omp_get_num_threads(), useful_threads(job)), share = omp_get_thread_num();
      if (share < shares) done = run_share(job, rows * share / shares, rows * (share + 1) / shares);
    }
    return done;
  }
#endif
  return run_share(job, 0, rows);
}
