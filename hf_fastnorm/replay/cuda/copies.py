"""The nodes that copy a graph's inputs in and its outputs out. Their outer addresses are set before each launch."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from ...backends.cuda import nvrtc
from ...backends.cuda.launch import LoadedKernel, checked, driver

SOURCE = '#include "copies.cu"\n'
MAX_COPIES = 32  # for one node, as in csrc/cuda/copies.cu
THREADS, MAX_BLOCKS = 256, 528


@cache
def kernel(device: torch.device) -> LoadedKernel:
    return LoadedKernel.load(nvrtc.cubin(SOURCE, nvrtc.architecture(device)), "copies", device.index)


class Copies:
    """Make it while `stream` is being captured. `inner` are the graph's own addresses."""

    def __init__(
        self, device: torch.device, stream: int, inner: Sequence[int], sizes: Sequence[int], inwards: bool
    ) -> None:
        self.inner = inner
        self._parts = [slice(start, start + MAX_COPIES) for start in range(0, len(inner), MAX_COPIES)]
        self._nodes = [_Node(device, stream, inner[part], sizes[part], inwards) for part in self._parts]

    @property
    def packed(self) -> bytes:
        return b"".join(node.packed for node in self._nodes)

    def point_at(self, executable: int, outer: list[int]) -> None:
        """Launches that are already queued keep their addresses."""
        for node, part in zip(self._nodes, self._parts, strict=True):
            node.point_at(executable, outer[part])


class _Node:
    def __init__(
        self, device: torch.device, stream: int, inner: Sequence[int], sizes: Sequence[int], inwards: bool
    ) -> None:
        arguments: Any = (ctypes.c_uint64 * (3 * MAX_COPIES))()
        sources, targets, lengths = (slice(at, at + len(inner)) for at in range(0, 3 * MAX_COPIES, MAX_COPIES))
        arguments[sources], arguments[targets], arguments[lengths] = inner, inner, sizes
        self._outer, self._addresses = sources if inwards else targets, list(inner)
        self._arguments, self._pointer = arguments, ctypes.c_void_p(ctypes.addressof(arguments))

        grid = min(max(sizes) // (16 * THREADS) + 1, MAX_BLOCKS), len(inner), 1
        function, address = kernel(device).in_primary_context, ctypes.addressof(self._pointer)
        checked(driver().cuLaunchKernel(function, *grid, THREADS, 1, 1, 0, stream, address, 0))
        self._node = driver().CUgraphNode(int(driver().cuStreamGetCaptureInfo(stream)[4][0]))
        self._parameters = parameters = driver().CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = function, address
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = grid
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = THREADS, 1, 1

    @property
    def packed(self) -> bytes:
        """`CopyNode` in csrc/host/graph_launch.cpp."""
        outer = ctypes.addressof(self._arguments) + 8 * self._outer.start
        return struct.pack(
            "4P", int(self._node), self._parameters.getPtr(), outer, self._outer.stop - self._outer.start
        )

    def point_at(self, executable: int, addresses: list[int]) -> None:
        if addresses != self._addresses:
            self._addresses, self._arguments[self._outer] = [], addresses  # not known, if an interrupt comes now
            checked(driver().cuGraphExecKernelNodeSetParams(executable, self._node, self._parameters))
            self._addresses = addresses
