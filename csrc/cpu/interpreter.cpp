#include "interpreter.h"

#include <algorithm>
#include <new>
#include <utility>

#if defined(_OPENMP)
#include <omp.h>
#endif

Job::Job(const Header& header, const std::vector<Instruction>& instructions, const Index* levels,
         std::vector<Strides> strides, std::vector<float> constants)
    : header_(header), strides_(std::move(strides)), constants_(std::move(constants)) {
  for (int level = 0; level < kMostLevels; ++level) rows_ *= levels_[level] = levels[level];

  const auto locate = [&](Operand& operand) {
    if (operand.base < kFirstGiven) return;
    const Strides& given = strides_[operand.base - kFirstGiven];
    operand = {operand.base, operand.offset * given.column, operand.stride * given.column, given.rows[0]};
  };
  instructions_.reserve(instructions.size());
  for (Instruction instruction : instructions) {
    if (instruction.result.base >= kFirstGiven + address_count()) continue;  // a statistic that nobody asked for
    locate(instruction.result);
    for (Operand& input : instruction.inputs) locate(input);
    instructions_.push_back(instruction);
  }
}

void Job::run(char* const* addresses, Index first, Index last, char* scratch) const {
  char* bases[kMostBases];
  bases[kScratch] = scratch;
  bases[kConstants] = reinterpret_cast<char*>(const_cast<float*>(constants_.data()));

  Index digits[kMostLevels] = {};
  for (Index level = 0, rest = first; rest; rest /= levels_[level++]) digits[level] = rest % levels_[level];

  const Instruction *start = instructions_.data(), *const end = start + instructions_.size();
  const Instruction* const first_unshared = start + header_.shared_count;
  while (first < last) {
    for (Index given = 0; given < address_count(); ++given) {
      Index offset = 0;
      for (int level = 0; level < kMostLevels; ++level) offset += digits[level] * strides_[given].rows[level];
      bases[kFirstGiven + given] = addresses[given] + offset;
    }
    // A batch stays within the first level, where rows are evenly spaced.
    const Index rows = std::min({header_.batch_rows, last - first, levels_[0] - digits[0]});
    for (const Instruction* each = start; each < end; ++each)
      each->loop(*each, bases, each < first_unshared ? 1 : rows);
    start = first_unshared;

    first += rows;
    digits[0] += rows;
    for (int level = 0; level + 1 < kMostLevels && digits[level] == levels_[level]; ++level) {
      digits[level] = 0;
      ++digits[level + 1];
    }
  }
}

namespace {

bool run_share(const std::vector<Job>& jobs, char* const* addresses, Index share, Index shares) {
  struct alignas(64) CacheLine {
    char bytes[64];
  };
  thread_local std::vector<CacheLine> scratch;
  for (const Job& job : jobs) {
    const std::size_t lines = job.scratch_bytes() / sizeof(CacheLine) + 1;
    try {
      if (scratch.size() < lines) scratch.resize(lines);
    } catch (const std::bad_alloc&) {
      return false;
    }
    job.run(addresses, job.rows() * share / shares, job.rows() * (share + 1) / shares, scratch.data()->bytes);
    addresses += job.address_count();
  }
  return true;
}

}  // namespace

Index useful_threads(const std::vector<Job>& jobs) {
  constexpr Index kValuesPerThread = 16384;  // a few microseconds: about what waking a thread costs
  Index values = 0, rows = 1;
  for (const Job& job : jobs) {
    values += job.values();
    rows = std::max(rows, job.rows());
  }
  return std::clamp<Index>(values / kValuesPerThread, 1, rows);
}

// The threads are torch's own: both link the same OpenMP runtime.
bool run_jobs(const std::vector<Job>& jobs, char* const* addresses, [[maybe_unused]] int threads) {
#if defined(_OPENMP)
  if (threads > 1) {
    bool done = true;
    // Always torch's full team, with idle members if need be: OpenMP ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads) reduction(&& : done)
    {
      const Index shares = std::min<Index>(omp_get_num_threads(), useful_threads(jobs)), share = omp_get_thread_num();
      if (share < shares) done = run_share(jobs, addresses, share, shares);
    }
    return done;
  }
#endif
  return run_share(jobs, addresses, 0, 1);
}
