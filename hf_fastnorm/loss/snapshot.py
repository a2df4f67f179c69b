"""Keeps the logits for the backward pass, without copying them where that can be helped.

Stock saves the log-probabilities, so a program may edit its logits before the backward pass. Torch's copy-on-write
allows that too: the memory is shared until one side writes, and is handed over if the other side is gone by then.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..errors import ignoring

Sharer = Callable[[], object]


class Snapshot(NamedTuple):
    values: Tensor
    sharer: Sharer  # gives None once nothing else uses that memory


def take(logits: Tensor) -> Snapshot:
    if _may_share(logits):
        with ignoring(RuntimeError):  # not every allocator's memory can be shared
            return Snapshot(torch._lazy_clone(logits.detach()), weakref.ref(logits.untyped_storage()))
    return Snapshot(logits.detach().clone(memory_format=torch.contiguous_format), lambda: None)


def unfilled(logits: Tensor) -> Snapshot:
    """For a kernel to copy the logits into."""
    return Snapshot(torch.empty_like(logits, memory_format=torch.contiguous_format), lambda: None)


def _may_share(logits: Tensor) -> bool:
    """The side that writes moves to a new address. So nobody may know the old one, as NumPy would.

    On a GPU the move ignores `record_stream` and runs on the default stream, so it could race with another stream.
    """
    maker = (logits if logits._base is None else logits._base).grad_fn
    if maker is None or isinstance(maker, BackwardCFunction) or not logits.untyped_storage().resizable():
        return False
    return logits.is_cpu
