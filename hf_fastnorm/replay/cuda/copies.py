"""The nodes that copy a graph's inputs in and its outputs out. Their outer addresses are set before each launch."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from ...backends.cuda import nvrtc
from ...backends.cuda.launch import Function, checked, driver
from ...errors import Declined

SOURCE = '#include "copies.cu"\n'
MOST_COPIES = 16  # as in csrc/cuda/copies.cu
THREADS, MOST_BLOCKS = 256, 528


@cache
def kernel(device: torch.device) -> Function:
    return Function.load(nvrtc.cubin(SOURCE, nvrtc.architecture(device)), "copies", device.index)


class CopyNode:
    """Make it while `stream` is being captured. `inner` are the graph's own addresses."""

    def __init__(
        self, device: torch.device, stream: int, inner: Sequence[int], sizes: Sequence[int], inwards: bool
    ) -> None:
        if len(inner) > MOST_COPIES:
            raise Declined("a segment takes or gives too many tensors")
        arguments: Any = (ctypes.c_uint64 * (3 * MOST_COPIES))()
        sources, targets, lengths = (slice(at, at + len(inner)) for at in range(0, 3 * MOST_COPIES, MOST_COPIES))
        arguments[sources], arguments[targets], arguments[lengths] = inner, inner, sizes
        self._outer, self.addresses = sources if inwards else targets, list(inner)
        self._arguments, self._pointer = arguments, ctypes.c_void_p(ctypes.addressof(arguments))

        grid = min(max(sizes) // (16 * THREADS) + 1, MOST_BLOCKS), len(inner), 1
        function, address = kernel(device).in_primary_context, ctypes.addressof(self._pointer)
        checked(driver().cuLaunchKernel(function, *grid, THREADS, 1, 1, 0, stream, address, 0))
        self._node = driver().CUgraphNode(int(driver().cuStreamGetCaptureInfo(stream)[4][0]))
        self._parameters = parameters = driver().CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = function, address
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = grid
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = THREADS, 1, 1
        self._set = driver().cuGraphExecKernelNodeSetParams

    @property
    def packed(self) -> bytes:
        """`CopyNode` in csrc/host/graph_launch.cpp."""
        outer = ctypes.addressof(self._arguments) + 8 * self._outer.start
        return struct.pack("3P", int(self._node), self._parameters.getPtr(), outer)

    def point_at(self, executable: Any, addresses: list[int]) -> None:
        """Launches that are already queued keep theirs."""
        self._arguments[self._outer] = addresses
        if (answer := self._set(executable, self._node, self._parameters))[0]:
            checked(answer)
        self.addresses = addresses
