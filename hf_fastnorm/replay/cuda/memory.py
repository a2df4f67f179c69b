"""How much of a GPU's memory is left, so that a program that only just fits goes on fitting."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...errors import Declined


def free_bytes(device: torch.device) -> int:
    """What torch may still ask the driver for."""
    free, total = torch.cuda.mem_get_info(device)
    if (fraction := torch.cuda.get_per_process_memory_fraction(device)) < 1:
        return min(free, int(fraction * total) - torch.cuda.memory_reserved(device))
    return free


@contextmanager
def with_room_to_repeat(device: torch.device) -> Iterator[None]:
    """Raises `Declined` at its end unless what was allocated inside, and is still held, would fit twice more."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() == "pluggable":  # that one keeps no statistics
        yield
        return
    before = torch.cuda.memory_allocated(device)
    yield
    allocated = torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - allocated
    if free_bytes(device) + cached < 2 * (allocated - before):
        raise Declined("the GPU has too little free memory to hold a trace's results beside the real call's")
