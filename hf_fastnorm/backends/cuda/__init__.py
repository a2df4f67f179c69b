"""The CUDA back end: prints a program over the primitives of csrc/cuda, and compiles it with NVRTC at first use."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch

from ...errors import Declined
from ...isolation import isolated
from ..interface import Job, Kernel, Launch, Task
from . import column_sums, nvrtc
from .arguments import NO_CHAINS, Chains, Packer
from .blueprint import blueprint_of
from .coverage import column_sum_of, supports
from .formulas import formulas_for
from .launch import LoadedKernel
from .order import mean_factor
from .printer import ENTRY_POINT, Blueprint, source
from .shapes import with_tables_cached

__all__ = ["NAME", "build", "missing", "serves", "supports"]

NAME = "cuda"

FIRST_WITH_INT8 = (7, 2)  # the compute capability that brought `cvt.pack.sat`
MAX_SPILLED_BYTES = 16


def missing() -> str | None:
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    return nvrtc.missing()


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # ROCm calls its GPUs "cuda" too


def build(task: Task) -> CudaKernel | InTurn:
    blueprint = blueprint_of(task)
    if blueprint is None:
        first, second = (build(task._replace(jobs=(job,))) for job in task.jobs)
        return _in_turn(first, second)
    if summed := column_sum_of(task.program):
        column_sums.require_eager_order(task, summed)
    return _kernel(blueprint, task.device)


class CudaKernel:
    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        quantises = any(slot.dtype == torch.int8 for slot in blueprint.program.results)
        if quantises and torch.cuda.get_device_capability(device) < FIRST_WITH_INT8:
            raise Declined("this GPU lacks the instructions for int8 output, which need compute capability 7.2")
        self._blueprint, self._device = blueprint, device
        self._packer, self._summed = Packer(blueprint.program, blueprint.layout), column_sum_of(blueprint.program)
        with isolated(device):
            self._function = _compiled(blueprint, device)

    def bind(self, jobs: Sequence[Job]) -> Launch:
        if self._blueprint.shape.flat_block:  # without statistics, the order of the rows is ours to choose
            jobs = [with_tables_cached(job) for job in jobs]
        if self._summed is None:
            return self._bind(jobs)
        (job,) = jobs
        return column_sums.bind(job, self._summed, self._blueprint.shape, self._device, self._bind)

    def _bind(self, jobs: Sequence[Job], chains: Chains = NO_CHAINS) -> Launch:
        blueprint, packer = self._blueprint, self._packer
        blocks = [blueprint.shape.blocks(chains.places or job.rows) for job in jobs]
        arguments = b"".join(
            packer.pack(job, count, mean_factor(job.rows, blueprint.measured_width, blueprint.exact), chains)
            for job, count in zip(jobs, blocks, strict=True)
        )
        pointers = [pointer for number, job in enumerate(jobs) for pointer in packer.pointers(job.operands, number)]
        return self._function.bind(sum(blocks), blueprint.shape.block, arguments, pointers)


class InTurn:
    """For two jobs that need different code."""

    def __init__(self, *kernels: Kernel) -> None:
        self._kernels = kernels

    def bind(self, jobs: Sequence[Job]) -> Launch:
        first, second = (kernel.bind([job]) for kernel, job in zip(self._kernels, jobs, strict=True))
        return lambda *tensors: first(*tensors) and second(*tensors)


def _compiled(blueprint: Blueprint, device: torch.device) -> LoadedKernel:
    blueprint = blueprint._replace(formulas=formulas_for(blueprint.program, device))
    # The shape caps the registers by an estimate, which a long program can exceed.
    while (function := _function(source(blueprint), device)).spilled_bytes > MAX_SPILLED_BYTES:
        if blueprint.shape.least_blocks <= 1:
            break
        blueprint = blueprint._replace(
            shape=blueprint.shape._replace(least_blocks=blueprint.shape.least_blocks * 3 // 4)
        )
    return function


@cache
def _function(text: str, device: torch.device) -> LoadedKernel:
    return LoadedKernel.load(nvrtc.cubin(text, nvrtc.architecture(device)), ENTRY_POINT, device.index)


_kernel, _in_turn = cache(CudaKernel), cache(InTurn)
