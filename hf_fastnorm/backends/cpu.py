"""The CPU back end: csrc/cpu."""

from __future__ import annotations

import struct
from functools import cache

import torch
from torch import Tensor

from .. import reference
from . import native
from .errors import Declined
from .layout import Geometry, Operand, contiguous_strides
from .variant import Launch, Variant

NAME = "cpu"

# In the order of the enums in csrc/options.h and csrc/cpu/job.h.
KINDS = ("rms", "centered", "layer", "torch_rms", "none")
ADDS = ("rounded", "scaled_input", "scaled_residual")
GATINGS = ("none", "before", "after")
FORMATS = (None, torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int8, torch.float8_e4m3fn)
CAPABILITIES = {"DEFAULT": 0, "AVX2": 1, "AVX512": 2}

WIDEST = 1 << 20
EAGER_GRAIN = 32768  # eager shares the sum of a single row among threads from this width


def missing() -> str | None:
    return native.failure


def serves(device: torch.device) -> bool:
    return device.type == "cpu"


def build(variant: Variant, rows: int, device: torch.device) -> CpuKernel:
    if variant.width > WIDEST:
        raise Declined(f"rows are wider than {WIDEST}")
    if variant.exact and rows == 1 and variant.measured_width >= EAGER_GRAIN and variant.recipe.kind != "layer":
        raise Declined(f"eager's sum of a single row of {EAGER_GRAIN} or more depends on its thread count")
    return _kernel(variant._replace(aligned=False, in_place=False, dense=False))


class CpuKernel:
    def __init__(self, variant: Variant) -> None:
        self._variant = variant

    def bind(self, geometry: Geometry, eps: float, scale: float) -> Launch:
        if "gate" not in geometry.operands:
            return self._bind(geometry, eps, scale)

        # The last bit of torch's exp depends on how it splits a tensor among threads, so it activates the gate.
        activated = Operand(torch.float32, contiguous_strides(geometry.shape))
        launch = self._bind(geometry._replace(operands={**geometry.operands, "gate": activated}), eps, scale)
        index, recipe = list(geometry.operands).index("gate"), self._variant.recipe

        def launch_activated(*tensors: Tensor) -> bool:
            return launch(
                *tensors[:index], reference.activate(recipe, tensors[index]).contiguous(), *tensors[index + 1 :]
            )

        return launch_activated

    def _bind(self, geometry: Geometry, eps: float, scale: float) -> Launch:
        variant, recipe, steps = self._variant, self._variant.recipe, self._variant.precisions
        dtypes = {name: operand.dtype for name, operand in geometry.operands.items()}
        options = (  # `Options` in csrc/cpu/job.h
            CAPABILITIES.get(torch.backends.cpu.get_cpu_capability(), 0),
            variant.backward,
            variant.width,
            variant.measured_width,
            KINDS.index(recipe.kind),
            ADDS.index(recipe.add),
            GATINGS.index(recipe.gate),
            recipe.weight_offset,
            recipe.post,
            recipe.quantised is not None,
            recipe.rounding != "native",
            *map(FORMATS.index, (steps.sum, steps.unit, steps.product)),
            *(FORMATS.index(dtypes.get(name)) for name in variant.slots),
        )
        launch: Launch = native.extension.bind_cpu(
            struct.pack(f"{len(options)}i", *options),
            geometry.pack(variant.slots, eps, scale, 0.0),
            bytes(map(variant.slots.index, dtypes)),
            bytes(len(dtypes)),
            torch.get_num_threads,
        )
        return launch


_kernel = cache(CpuKernel)
