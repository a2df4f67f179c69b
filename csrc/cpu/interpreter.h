// Runs instructions over all rows, a batch at a time, so that what they hand on stays in the first-level cache.
#pragma once

#include <vector>

#include "instruction.h"

struct Header {
  Index batch_rows, scratch_bytes;
  Index shared_count;  // so many instructions at the start give the same for all rows, and run once in each thread
  Index row_values;    // a measure of one row's work
};

// How a table or a slot lies in memory, in bytes.
struct Strides {
  Index column, rows[kMostLevels];
};

// `Job` in backends/interface.py, with its own copy of the instructions. The first level varies fastest here.
class Job {
 public:
  Job(const Header& header, const std::vector<Instruction>& instructions, const Index* levels,
      std::vector<Strides> strides, std::vector<float> constants);

  Index rows() const { return rows_; }
  Index values() const { return rows_ * header_.row_values; }
  Index scratch_bytes() const { return header_.scratch_bytes; }
  Index address_count() const { return strides_.size(); }

  void run(char* const* addresses, Index first, Index last, char* scratch) const;

 private:
  Header header_;
  std::vector<Instruction> instructions_;
  Index levels_[kMostLevels], rows_ = 1;
  std::vector<Strides> strides_;
  std::vector<float> constants_;
};

// How many threads the jobs can keep busy.
Index useful_threads(const std::vector<Job>& jobs);

// `addresses` has those of each job in turn. Returns false if there was no memory for scratch.
bool run_jobs(const std::vector<Job>& jobs, char* const* addresses, int threads);
