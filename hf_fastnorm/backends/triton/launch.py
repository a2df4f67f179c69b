"""Turns printed source into a Triton function, and starts it once for each job."""

from __future__ import annotations

import hashlib
import linecache
import struct
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...errors import BackendFailure, raise_if_foreign
from ..cuda.order import mean_factor
from ..interface import MAX_LEVELS, VECTOR_BYTES, Job, Launch
from .source import MAX_COLUMNS, TritonBlueprint, source_of

MAX_BLOCKS_IN_A_ROW = 65535  # the limit of a grid's second axis


class TritonKernel:
    def __init__(self, blueprints: tuple[TritonBlueprint, ...], device: torch.device, aligned: bool) -> None:
        self._blueprints, self._device, self._aligned = blueprints, device, aligned
        self._has_run = False

    def bind(self, jobs: Sequence[Job]) -> Launch:
        starts = [_starter(blueprint, job, self._device) for blueprint, job in zip(self._blueprints, jobs, strict=True)]
        masks = [
            (operand.tensor, VECTOR_BYTES - 1 if self._aligned and slot.width > 1 else 0)
            for job in jobs
            for slot, operand in zip(self._blueprints[0].program.slots, job.operands, strict=False)
        ]
        index = self._device.index

        def launch(*tensors: Tensor) -> bool:
            if any(not (address := tensors[number].data_ptr()) or address & mask for number, mask in masks):
                return False
            try:
                with nullcontext() if index is None else torch.accelerator.device_index(index):
                    for start in starts:
                        start(tensors)
            except Exception as error:
                raise_if_foreign(error)
                # The first launch, in the self-check, is where Triton looks for its compilers and its driver.
                if self._has_run:
                    raise
                raise BackendFailure(f"Triton cannot build the kernel ({_first_cause(error)})") from error
            self._has_run = True
            return True

        return launch


def _first_cause(error: BaseException) -> str:
    """Triton wraps an error once for each call that led to it."""
    return _first_cause(error.__cause__) if error.__cause__ else f"{type(error).__name__}: {error}"


def _starter(blueprint: TritonBlueprint, job: Job, device: torch.device) -> Callable[[Sequence[Tensor]], None]:
    steps = blueprint.program.steps
    rows_in_block, blocks_in_row, warps = _shape(blueprint)
    start = _function(blueprint)[-(-job.rows // rows_in_block), blocks_in_row]

    layouts = [(each.tensor, (each.offset, each.column_stride, *each.row_strides)) for each in job.operands]
    left_off = [None] * (len(blueprint.program.slots) - len(layouts))
    factors = [mean_factor(job.rows, steps[steps[index].inputs[0]].width, blueprint.exact) for index in blueprint.means]
    bits = [struct.unpack("i", struct.pack("f", number))[0] for number in (*job.constants, *factors)]
    inner_sizes = (*job.levels[1:], *(1,) * (MAX_LEVELS - len(job.levels)))
    rest = (*left_off, *bits, job.rows, *inner_sizes, rows_in_block, len(job.levels))

    options = {"num_warps": warps, "enable_fp_fusion": False}  # each of eager's operations rounds by itself
    if device.type == "cuda" and torch.version.cuda:
        options["enable_reflect_ftz"] = False  # or NVIDIA's maths library flushes subnormals, unlike torch's
    return lambda tensors: start(*[(tensors[number], *layout) for number, layout in layouts], *rest, **options)


def _shape(blueprint: TritonBlueprint) -> tuple[int, int, int]:
    """Rows for each block, blocks for each row, and warps for each block."""
    width = max(
        *(step.width for step in blueprint.program.steps), *(store.columns.count for store in blueprint.program.stores)
    )
    columns = blueprint.columns_at_a_time(width)
    summed = max((order.round_width for order in blueprint.orders if order), default=1)
    rows = max(1, MAX_COLUMNS // max(columns, summed))
    blocks = (
        1 if blueprint.orders else min(-(-width // columns), MAX_BLOCKS_IN_A_ROW)
    )  # each would repeat the statistics
    return rows, blocks, 4 if summed <= 512 and columns <= MAX_COLUMNS else 8


@cache
def _function(blueprint: TritonBlueprint) -> Any:
    source = source_of(blueprint)
    # Triton reads a function's source through `inspect`, which looks in this cache before it looks for a file.
    name = f"<hf_fastnorm kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "hf_fastnorm_kernel"}
    exec(compile(source, name, "exec", dont_inherit=True), namespace)
    return namespace["kernel"]
