"""Keeps the rest of the program from meeting a capture.

While a stream is being captured, CUDA fails any call that waits for the whole GPU, in whichever thread. So for that
long, torch's entry points for such calls wait for the capture to end. Captures take turns too.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ... import _compat
from ...errors import NotNow
from ...scope import Scope, scoped

ENTRY_POINTS = (  # of `torch._C`. Freeing memory waits for the GPU too.
    *("_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache", "_accelerator_emptyCache"),
    *("_host_emptyCache", "_accelerator_emptyHostCache", "_cuda_ipc_collect", "_cuda_clearCublasWorkspaces"),
)
OTHER_LIBRARIES = ("cupy", "jax", "numba.cuda", "pycuda")  # they call CUDA themselves
MAX_WAIT = 0.02  # seconds, for threads that were already inside an entry point

_lock = threading.RLock()  # a signal handler may reach an entry point in the thread that captures
_passed: list[None] = []  # an item for each call that has got through the gate and is still running

if hasattr(os, "register_at_fork"):  # or the child would find the gate closed for good
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@scoped
def closed_gate(scope: Scope) -> None:
    """Around a capture. Raises `NotNow` if another thread cannot be kept out."""
    scope.change(_lock.acquire, _lock.release)
    if gc.isenabled():  # a finaliser's work on the GPU would end up in the graph
        scope.change(gc.disable, gc.enable)
    if len(_compat.current_frames()) == 1:
        return
    for library in OTHER_LIBRARIES:
        if library in sys.modules:
            raise NotNow(f"another thread could synchronise the GPU through {library}, which a capture would make fail")
    if torch.backends.cudnn.benchmark:
        raise NotNow("another thread could synchronise the GPU to time a convolution, since cudnn.benchmark is on")
    for name in ENTRY_POINTS:
        if (function := getattr(torch._C, name, None)) is not None:
            scope.set(partial(setattr, torch._C, name), partial(_after_capture, function), before=function)
    deadline = time.monotonic() + MAX_WAIT
    while _passed or _is_any_thread_inside():
        if time.monotonic() > deadline:
            raise NotNow("another thread is waiting for the GPU")
        time.sleep(MAX_WAIT / 100)


def _after_capture(function: Callable[..., Any], *args: Any) -> Any:
    with Scope() as scope:
        with _lock:
            scope.change(partial(_passed.append, None), _passed.pop)
        return function(*args)


def _is_any_thread_inside() -> bool:
    """The entry points are written in C, so a thread that is inside one shows a frame whose code names it."""
    codes = {thread: frame.f_code for thread, frame in _compat.current_frames().items()}
    del codes[threading.get_ident()]
    return any(name in code.co_names for code in codes.values() for name in ENTRY_POINTS)
