"""One segment of one layer as a CUDA graph.

It copies its inputs in and its outputs out, so it behaves as a function does: what it gives is the caller's to keep.
"""

from __future__ import annotations

import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...backends import native
from ...backends.cuda.launch import checked, driver, primary_context
from ..script import Segment
from .copies import CopyNode
from .layouts import ALIGNMENT, Outputs, span, staging_for
from .pool import Pool

GRAPH_API_VERSION = 12000

# Takes the segment's inputs, in the captured shapes and strides. It gives None, having run nothing, if a weight has
# moved, an input is aligned otherwise, another stream or context is current, or the user is capturing a graph.
Play = Callable[..., Sequence[Tensor] | None]


class Graph:
    """`moving` and `weights` are the places of the tensors among the inputs. It keeps none of them alive."""

    def __init__(
        self, segment: Segment, inputs: Sequence[Any], moving: Sequence[int], weights: Sequence[int], pool: Pool
    ) -> None:
        self.pool, self._moving, self._weights = pool, moving, weights
        self._weight_addresses = [inputs[at].data_ptr() for at in weights]
        self._current_stream = partial(torch._C._cuda_getCurrentRawStream, pool.device.index)
        self._stream, self._context = self._current_stream(), int(primary_context(pool.device.index))
        self._lock, captured = threading.Lock(), list[Any]()
        weakref.finalize(self, _destroy, captured).atexit = False
        with pool.capturing(captured) as stream:
            staged = [staging_for(each) if at in moving else each for at, each in enumerate(inputs)]
            inner, sizes = [staged[at].data_ptr() for at in moving], [span(staged[at]) for at in moving]
            self._in = CopyNode(pool.device, stream, inner, sizes, inwards=True)
            outputs = segment(*staged)
            self._outputs = Outputs(outputs, staged)
            self._out = CopyNode(pool.device, stream, self._outputs.captured, self._outputs.sizes, inwards=False)
        self._executable = checked(driver().cuGraphInstantiate(captured[0], 0))
        captured.append(self._executable)

    def has_weights_of(self, inputs: Sequence[Any]) -> bool:
        return [inputs[at].data_ptr() for at in self._weights] == self._weight_addresses

    def bind(self) -> Play:
        """Call it once. The function keeps the graph alive."""
        if native.extension is None:
            return self._play
        handles = struct.pack("7P", *_driver_addresses(), self._context, self._stream, int(self._executable))
        weights = [part for pair in zip(self._weights, self._weight_addresses, strict=True) for part in pair]
        numbers = (struct.pack(f"{len(each)}Q", *each) for each in (self._moving, weights))
        outputs = tuple(self._outputs.allocators), self._outputs.finish
        packed = handles + self._in.packed + self._out.packed
        play: Play = native.extension.bind_graph(packed, *numbers, *outputs, self._current_stream, self)
        return play

    def _play(self, *inputs: Any) -> Sequence[Tensor] | None:
        """csrc/host/graph_launch.cpp does the same, faster."""
        is_in_place = int(driver().cuCtxGetCurrent()[1]) == self._context and self._current_stream() == self._stream
        if not is_in_place or torch.cuda.is_current_stream_capturing() or not self.has_weights_of(inputs):
            return None
        sources = [inputs[at].data_ptr() for at in self._moving]
        if any(not new or (new - old) % ALIGNMENT for new, old in zip(sources, self._in.addresses, strict=True)):
            return None
        made = tuple(allocate() for allocate in self._outputs.allocators)
        with self._lock:
            for node, addresses in ((self._in, sources), (self._out, [each.data_ptr() for each in made])):
                if addresses != node.addresses:
                    node.point_at(self._executable, addresses)
            checked(driver().cuGraphLaunch(self._executable, self._stream))
        return made if self._outputs.finish is None else self._outputs.finish(made, inputs)


@cache
def _driver_addresses() -> list[int]:
    names = (b"cuCtxGetCurrent", b"cuStreamIsCapturing", b"cuGraphExecKernelNodeSetParams", b"cuGraphLaunch")
    return [int(checked(driver().cuGetProcAddress(name, GRAPH_API_VERSION, 0))) for name in names]


def _destroy(captured: list[Any]) -> None:
    """The driver waits for launches that are under way."""
    for destroy, each in zip((driver().cuGraphDestroy, driver().cuGraphExecDestroy), captured, strict=False):
        destroy(each)
