"""The CUDA back end: csrc/cuda, compiled by NVRTC at first use."""

from __future__ import annotations

from functools import cache

import torch

from . import cuda_source, nvrtc
from .cuda_launch import Function
from .cuda_order import Order, order_of
from .cuda_shapes import Shape, shape_of
from .errors import Declined
from .isolation import isolated
from .layout import Geometry
from .variant import Launch, Variant

NAME = "cuda"

MOST_BLOCKS = 2**31 - 1
FIRST_WITH_INT8 = (7, 2)  # the compute capability that brought `cvt.pack.sat`


def missing() -> str | None:
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    return nvrtc.missing()


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def build(variant: Variant, rows: int, device: torch.device) -> CudaKernel:
    if variant.dtype("output") == torch.int8 and torch.cuda.get_device_capability(device) < FIRST_WITH_INT8:
        raise Declined("this GPU lacks the instructions for int8 output, which need compute capability 7.2")
    order = order_of(variant, rows)
    shape = shape_of(variant, order, rows)
    if variant.has("partial_sums") and not shape.resident:
        raise Declined("the running sums do not fit in registers")
    if rows > MOST_BLOCKS * shape.rows_per_block:
        raise Declined("there are more rows than one launch can take")
    return _kernel(variant, order, shape, device)


class CudaKernel:
    def __init__(self, variant: Variant, order: Order, shape: Shape, device: torch.device) -> None:
        self._variant, self._shape = variant, shape
        with isolated(device):
            binary = nvrtc.cubin(cuda_source.source(variant, order, shape), nvrtc.architecture(device))
            self._function = Function.load(binary, cuda_source.entry_point(variant), device.index)

    def bind(self, geometry: Geometry, eps: float, scale: float) -> Launch:
        variant, shape = self._variant, self._shape
        like_eager_mean = variant.exact and not variant.backward
        factor = geometry.mean_factor(variant.measured_width) if like_eager_mean else 1 / variant.measured_width
        return self._function.bind(
            -(-(geometry.chains or geometry.rows) // shape.rows_per_block),
            (shape.threads, shape.rows_per_block),
            geometry.pack(variant.slots, eps, scale, factor),
            bytes(map(variant.slots.index, geometry.operands)),
            geometry.alignment_masks() if variant.aligned else bytes(len(geometry.operands)),
        )


_kernel = cache(CudaKernel)
