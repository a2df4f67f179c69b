"""Patching from several threads at once."""

import sys
import threading
import warnings

from torch import nn
from torch.utils import _python_dispatch

from hf_fastnorm import patch_model
from hf_fastnorm.patching.patch import patch_of


def test_patching_from_threads_leaves_the_process_alone():
    def state():
        flags = {name: value for name, value in vars(_python_dispatch).items() if name.startswith("_is_in_")}
        return flags, list(warnings.filters)

    def patch(widths):
        for width in widths:
            norms.append(patch_model(nn.RMSNorm(width)))
            seen.append(state())

    patch_model(nn.RMSNorm(8))
    before, seen, norms, interval = state(), [], [], sys.getswitchinterval()
    threads = [threading.Thread(target=patch, args=(range(200 + start, 232, 4),)) for start in range(4)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert [*seen, state()] == [before] * 33 and all(map(patch_of, norms))
