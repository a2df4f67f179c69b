"""Keeps our own trial runs out of the caller's autograd graph, hooks, modes and CUDA graphs."""

from __future__ import annotations

import ctypes
import sys
from functools import cache, partial
from typing import Any

import torch

from . import _compat
from .errors import NotNow, ignoring
from .scope import Action, Scope, scoped

RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

# Under autograd's own vmap, drawing a random number raises.
_BATCHED_GRADIENTS = _compat.DispatchKeySet(_compat.dispatch_key_parse("VmapMode"))


@scoped
def isolated(scope: Scope, device: torch.device, *, keep_autocast: bool = False) -> None:
    """Around a trial run, which may read its results. Raises `NotNow` if that would break the program."""
    require_free_to_synchronise(device)
    if device.type == "cuda":
        scope.change(swap := capture_mode_swap(), swap)
    scope.enter(_compat.DisableTorchFunction)
    while _compat.peek_interpreter_stack() is not None:  # torch.func's transforms
        scope.take(_compat.pop_transform, _compat.push_transform)
    scope.enter(_compat.ExcludeDispatchKeyGuard, _BATCHED_GRADIENTS)
    # It brings autograd back inside a registered operator. At the end it also restores the three switches below.
    scope.enter(_compat.InferenceMode, False)
    _compat.set_grad_enabled(False)
    _compat.set_multithreading_enabled(False)
    if not keep_autocast and torch.amp.is_autocast_available(device.type):
        torch.set_autocast_enabled(device.type, False)
    # Gradient checkpointing counts the tensors that are saved under it. Where hooks are disabled there are none.
    if _compat.saved_tensors_hooks_is_enabled():
        push = partial(_compat.push_saved_tensors_default_hooks, lambda saved: saved.detach(), lambda saved: saved)
        scope.change(push, _compat.pop_saved_tensors_default_hooks)


def require_free_to_synchronise(device: torch.device) -> None:
    """Raises `NotNow` where waiting for the device is an error or a warning."""
    if device.type != "cuda":
        return
    if torch.cuda.is_current_stream_capturing():
        raise NotNow("first seen during CUDA graph capture: run the same shapes once before capturing")
    if torch.cuda.get_sync_debug_mode():
        raise NotNow("first seen under the sync debug mode, and a check would synchronise")


@scoped
def beside_captures(scope: Scope, device: torch.device) -> None:
    """Lets this thread wait for the device without ending a capture that the user has begun in another."""
    if device.type == "cuda":
        scope.change(swap := capture_mode_swap(), swap)


def capture_mode_swap() -> Action:
    """An action that relaxes this thread's capture mode, and puts it back when it is called again.

    While the user captures a graph, CUDA otherwise forbids all threads to allocate, free or wait, and ends the capture.
    """
    if (library := libcuda()) is None:
        return tuple
    return partial(library.cuThreadExchangeStreamCaptureMode, ctypes.pointer(ctypes.c_int(RELAXED)))


@cache
def libcuda() -> Any:
    """The driver, for the calls that a `Scope` makes: cuda-bindings may run Python code. None on other GPUs."""
    with ignoring(OSError):
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    return None
