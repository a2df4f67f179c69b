"""Keeps our own trial runs out of the caller's autograd graph, hooks, modes and CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from .errors import NotNow

# Under autograd's own vmap, drawing a random number raises.
_BATCHED_GRADIENTS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))


@contextmanager
def isolated(device: torch.device, *, keep_autocast: bool = False) -> Iterator[None]:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise NotNow("first seen during CUDA graph capture: run the same shapes once before capturing")
    autocasting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    try:
        if autocasting and not keep_autocast:
            torch.set_autocast_enabled(device.type, False)
        with (
            torch._C.DisableTorchFunction(),
            temporarily_clear_interpreter_stack(),  # torch.func's transforms
            torch._C._ExcludeDispatchKeyGuard(_BATCHED_GRADIENTS),
            torch.inference_mode(False),  # also brings autograd back inside a registered operator
            torch.no_grad(),
            _saving_privately(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
    finally:
        if autocasting:
            torch.set_autocast_enabled(device.type, True)


def _saving_privately() -> AbstractContextManager[None]:
    """Gradient checkpointing counts the tensors that are saved under it."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return nullcontext()  # there are none, and adding any would raise
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor)
