"""The process as it was before this package imported torch. `hf-fastnorm run` hands its program the same."""

import os

ENVIRONMENT = dict(os.environ)
# With OMP_PROC_BIND set, loading torch ties the main thread to one core.
CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
