"""One call as a CUDA graph.

It copies its inputs in and its outputs out, so it behaves as a function does: what it gives is the caller's to keep.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ... import _compat, native
from ...backends.cuda.launch import checked, driver, in_context, primary_context
from ...isolation import RELAXED, capture_mode_swap, libcuda
from ...scope import Scope, in_turn, scoped
from .copies import Copies
from .layouts import ALIGNMENT, Outputs, span, staging_for

GRAPH_API_VERSION = 12000

Play = Callable[..., Sequence[Tensor] | None]


def current_stream(device: torch.device) -> int:
    return _compat.cuda_raw_stream(device.index)


def is_in_green_context(device: torch.device) -> bool:
    """Such a context has only a share of the GPU, and streams of its own."""
    status, current_device = driver().cuCtxGetDevice()
    is_there = not status and int(current_device) == device.index
    return is_there and int(driver().cuCtxGetCurrent()[1]) != int(primary_context(device.index))


class Graph:
    """Made by `Pool.capture`. It keeps no input alive, and may be dropped at any time.

    `play` takes inputs with the captured shapes and strides. It gives None, having run nothing, if the graph is stale,
    an input is aligned otherwise, another stream or a green context is current, or the user is capturing.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Any],
        in_place: Collection[int],
        device: torch.device,
        stream: int,
        owner: object,
    ) -> None:
        """It is captured on the current stream, and runs on `stream`. `owner` holds the memory."""
        self._addresses = {place: inputs[place].data_ptr() for place in in_place}
        tensors = (place for place, value in enumerate(inputs) if isinstance(value, Tensor) and value.numel())
        copied = [place for place in tensors if place not in self._addresses]
        side, lifetime, captured = current_stream(device), Scope(), ctypes.c_void_p()
        with capturing(side, captured, lifetime):
            staged = list(inputs)
            for place in copied:
                staged[place] = staging_for(inputs[place])
            inner = [staged[place] for place in copied]
            copy_in = Copies(device, side, [*map(Tensor.data_ptr, inner)], [*map(span, inner)], inwards=True)
            results = function(*staged)
            outputs = Outputs(results, staged, device)
            copy_out = Copies(device, side, outputs.captured, outputs.sizes, inwards=False)
        executable = _instantiated(captured, lifetime)
        self.nodes: int = driver().cuGraphGetNodes(captured.value, 0)[2]
        launcher = _Launcher(device, stream, executable, copied, self._addresses, copy_in, copy_out, outputs)
        launcher.kept = lifetime, owner
        self.play: Play = launcher.play if native.extension is None else launcher.compiled()

    def is_stale(self, inputs: Sequence[Any]) -> bool:
        """Whether a tensor that it uses in place has moved."""
        return _has_moved(self._addresses, inputs)


def _has_moved(addresses: dict[int, int], inputs: Sequence[Any]) -> bool:
    return any(inputs[place].data_ptr() != address for place, address in addresses.items())


@scoped
def capturing(scope: Scope, stream: int, graph: ctypes.c_void_p, lifetime: Scope) -> None:
    """Captures the stream into `graph`, which is destroyed with `lifetime`, and stays null if the capture fails.

    It goes through the driver: while torch captures, any thread that draws a random number gets an error.
    """
    _destroy_with(lifetime, libcuda().cuGraphDestroy, graph)
    scope.defer(partial(libcuda().cuStreamEndCapture, ctypes.c_void_p(stream), ctypes.pointer(graph)))
    checked((driver().CUresult(libcuda().cuStreamBeginCapture_v2(ctypes.c_void_p(stream), RELAXED)),))


def _instantiated(graph: ctypes.c_void_p, lifetime: Scope) -> int:
    _destroy_with(lifetime, libcuda().cuGraphExecDestroy, executable := ctypes.c_void_p())
    status = libcuda().cuGraphInstantiateWithFlags(ctypes.pointer(executable), graph, ctypes.c_ulonglong(0))
    checked((driver().CUresult(status),))
    return executable.value or 0


def _destroy_with(lifetime: Scope, destroy: Callable[..., int], handle: ctypes.c_void_p) -> None:
    """That may be in the middle of the user's capture. The driver lets launches that are under way finish."""
    swap = capture_mode_swap()
    lifetime.defer(in_turn(swap, partial(destroy, handle), swap))


@dataclass(eq=False)
class _Launcher:
    _device: torch.device
    _stream: int
    _executable: int
    _copied: Sequence[int]
    _addresses: dict[int, int]
    _in: Copies
    _out: Copies
    _outputs: Outputs
    kept: object = field(init=False)  # what must live as long as it can launch

    def __post_init__(self) -> None:
        self._context, self._lock = int(primary_context(self._device.index)), threading.Lock()

    def compiled(self) -> Play:
        """As `play`, but faster: csrc/host/graph_launch.cpp."""
        where = self._context, self._stream, self._executable, self._device.index
        handles = struct.pack("10P", *_driver_addresses(), *where)
        in_place = [number for pair in self._addresses.items() for number in pair]
        numbers = (struct.pack(f"{len(items)}Q", *items) for items in (self._copied, in_place))
        outputs = tuple(self._outputs.allocators), self._outputs.finish
        stream = partial(_compat.cuda_raw_stream, self._device.index)
        play: Play = native.extension.bind_graph(
            handles, self._in.packed, self._out.packed, *numbers, *outputs, stream, self
        )
        return play

    def play(self, *inputs: Any) -> Sequence[Tensor] | None:
        if current_stream(self._device) != self._stream or _has_moved(self._addresses, inputs):
            return None
        sources = [inputs[place].data_ptr() for place in self._copied]
        if any(not new or (new - old) % ALIGNMENT for new, old in zip(sources, self._in.inner, strict=True)):
            return None
        is_current = int(driver().cuCtxGetCurrent()[1]) == self._context
        if not is_current and is_in_green_context(self._device):
            return None
        with nullcontext() if is_current else in_context(self._context):
            if any(driver().cuStreamIsCapturing(self._stream)):
                return None
            made = tuple(allocate() for allocate in self._outputs.allocators)
            with self._lock:
                self._in.point_at(self._executable, sources)
                self._out.point_at(self._executable, [tensor.data_ptr() for tensor in made])
                checked(driver().cuGraphLaunch(self._executable, self._stream))
        return made if self._outputs.finish is None else self._outputs.finish(made, inputs)


@cache
def _driver_addresses() -> list[int]:
    """As `Handles` in csrc/host/graph_launch.cpp starts."""
    of_contexts = b"cuCtxGetCurrent", b"cuCtxSetCurrent", b"cuCtxGetDevice"
    names = (*of_contexts, b"cuStreamIsCapturing", b"cuGraphExecKernelNodeSetParams", b"cuGraphLaunch")
    return [int(checked(driver().cuGetProcAddress(name, GRAPH_API_VERSION, 0))) for name in names]
