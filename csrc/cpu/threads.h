#pragma once

#include "job.h"

// How many threads the job can keep busy.
Index useful_threads(const Job& job);

// Runs all rows. Returns false if there was no memory for scratch.
bool run_job(const Job& job, int threads);
