"""Whether a capture could disturb another thread: one that synchronises the GPU meanwhile gets an error."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType, ModuleType

SHORTEST_WAIT = 1.0  # seconds. A thread that wakes more often is polling.

_GPU_PACKAGES = {"torch", "transformers", "accelerate", "triton", "cupy", "jax", "cuda"}
# Torch's own background threads, which never synchronise. The first stays for good once anything has been compiled.
_HOUSEKEEPING = ("torch._inductor.compile_worker.", "torch.utils.data._utils.pin_memory")
_WAIT = threading.Condition.wait.__code__
# Where a thread stays until another ends, or until it is given work. Some have other names in later Pythons.
_PARKED = {("threading", "join"), ("threading", "_wait_for_tstate_lock"), ("concurrent.futures.thread", "_worker")}


def thread_at_work() -> str | None:
    """The name of another thread that might use the GPU at any moment, if there is one."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # it would make a cycle that keeps all our callers' tensors alive
    for identity, frame in frames.items():
        if not _is_waiting(frame) and any(map(_may_use_gpu, _callers(frame))):
            return next((each.name for each in threading.enumerate() if each.ident == identity), "unnamed")
    return None


def _is_waiting(frame: FrameType) -> bool:
    """Events, queues and futures all wait on a condition, which takes a waiter off its list to wake it."""
    if frame.f_code is _WAIT:
        names = frame.f_locals
        is_patient = names.get("timeout") is None or names["timeout"] >= SHORTEST_WAIT
        return is_patient and names.get("waiter") in names["self"]._waiters
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) in _PARKED


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _may_use_gpu(frame: FrameType) -> bool:
    """A notebook's own threads, for one, run no code that knows of torch."""
    module = frame.f_globals.get("__name__", "")
    if module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_HOUSEKEEPING):
        return False
    return module == "__main__" or any(map(_is_of_gpu, list(frame.f_globals.values())))


def _is_of_gpu(value: object) -> bool:
    kind = type(value)
    is_named = issubclass(kind, type) or kind.__name__ in ("function", "builtin_function_or_method")
    home = vars(value).get("__name__") if issubclass(kind, ModuleType) else (value if is_named else kind).__module__
    return str(home).partition(".")[0] in _GPU_PACKAGES
