"""The memory in which a model's graphs work, and the stream on which they are captured.

Nothing in a pool outlasts a launch, and one stream runs all its graphs in turn. So they all share the same few blocks.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...backends.cuda.launch import checked, driver
from ...errors import NotNow

LEAST_FREE_BYTES = 512 << 20  # a program that only just fits must go on fitting

_C: Any = torch._C
PoolId = tuple[int, int]


class _Side(NamedTuple):
    """cuBLAS keeps a workspace for each stream, and the graphs hold its address.

    Torch can only free all workspaces at once, as `torch.compile` does, which would break the user's own graphs. So
    ours lies in a pool that is never given back, and the next model takes over both.
    """

    stream: torch.cuda.Stream  # our own: those of torch's are lent to other threads too
    workspace: PoolId


_spare: defaultdict[int, list[_Side]] = defaultdict(list)  # by device


class Pool:
    """Make it with its device current."""

    def __init__(self, device: torch.device) -> None:
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if torch.cuda.mem_get_info(device)[0] + cached < LEAST_FREE_BYTES:
            raise NotNow("the GPU has too little free memory")
        self.device, self._id = device, torch.cuda.graph_pool_handle()
        try:
            self._side = _spare[device.index].pop()
        except IndexError:
            stream = checked(driver().cuStreamCreate(driver().CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._side = _Side(torch.cuda.ExternalStream(int(stream), device), torch.cuda.graph_pool_handle())
            _hold(device, self._side.workspace)
        _hold(device, self._id)
        weakref.finalize(self, _release, device, self._id, self._side).atexit = False

    @property
    def bytes(self) -> int:
        ours = (self._id, self._side.workspace)
        return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] in ours)

    @contextmanager
    def capturing(self, captured: list[Any]) -> Iterator[int]:
        """Gives the stream, and puts the graph in the list if all goes well.

        It goes through the driver: while torch captures, any thread that draws a random number gets an error.
        """
        stream, cuda = self._side.stream, driver()
        with torch.cuda.stream(stream):
            with _allocating_in(self.device, self._side.workspace):
                torch.cuda.current_blas_handle()
            with _allocating_in(self.device, self._id):
                mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
                checked(cuda.cuStreamBeginCapture(stream.cuda_stream, mode))
                try:
                    yield stream.cuda_stream
                finally:
                    status, graph = cuda.cuStreamEndCapture(stream.cuda_stream)
                    captured += [] if status else [graph]
        checked((status,))


@contextmanager
def _allocating_in(device: torch.device, pool: PoolId) -> Iterator[None]:
    _C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device.index, pool)
        _C._cuda_releasePool(device.index, pool)


def _hold(device: torch.device, pool: PoolId) -> None:
    _C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    _C._cuda_endAllocateToPool(device.index, pool)


def _release(device: torch.device, pool: PoolId, side: _Side) -> None:
    _C._cuda_releasePool(device.index, pool)
    _spare[device.index].append(side)
