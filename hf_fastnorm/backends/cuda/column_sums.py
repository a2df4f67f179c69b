"""The operation "column_sum", in eager's order and without storing its terms.

The program's kernel forms eager's running sums, one row of them for each "chain" (csrc/cuda/chains.cuh).
A second kernel merges them (csrc/cuda/column_sums.cu).
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from ...bits import same_bits
from ...errors import Declined
from ...isolation import isolated
from ...program.operations import column_sum
from ...program.program import Store
from ..interface import VECTOR_BYTES, Job, Launch, Operand, Pointer, Task
from . import nvrtc
from .arguments import Chains
from .launch import LoadedKernel
from .shapes import LaunchShape

SUMS_PER_THREAD = 4  # of eager's
CHAINS_PER_BLOCK = 4 * SUMS_PER_THREAD
MERGING_THREADS = 512
BUSY_THREADS = 384  # with fewer on each multiprocessor, memory waits for them
WIDEST = 8192  # beyond, the running sums do not fit in registers beside the row


def eager_chains(rows: int, width: int, device: torch.device) -> int:
    """How many running sums eager keeps for each column."""
    properties = torch.cuda.get_device_properties(device)
    blocks_wanted = properties.multi_processor_count * (properties.max_threads_per_multi_processor // 128)
    rows_per_thread, column_blocks = -(-rows // 4), -(-width // 128)
    if rows_per_thread < 256:
        return CHAINS_PER_BLOCK
    filling = min(-(-blocks_wanted // column_blocks), -(-rows_per_thread // 16))
    return CHAINS_PER_BLOCK * max(filling, -(-rows_per_thread // 256))


def chains_of(rows: int, width: int, shape: LaunchShape, device: torch.device) -> Chains:
    """A place takes all four sums of an eager thread, and stores a quarter as much, if all such places run at once."""
    count = eager_chains(rows, width, device)
    threads = count // SUMS_PER_THREAD * shape.threads / torch.cuda.get_device_properties(device).multi_processor_count
    fits = BUSY_THREADS <= threads <= shape.least_blocks * shape.threads * shape.rows_per_block
    return Chains(count, count // SUMS_PER_THREAD if fits else count)


def require_eager_order(task: Task, summed: Store) -> None:
    (job,), steps = task.jobs, task.program.steps
    result = job.operands[summed.columns.slot]
    if not task.aligned or result.offset % 4 or result.column_stride != 1:
        raise Declined("the column sums are not aligned")
    if not _has_eager_order(job.rows, summed.columns.count, steps[steps[summed.step].inputs[0]].dtype, task.device):
        raise Declined("at this shape torch sums the columns faster, or in another order")


@lru_cache(maxsize=4096)
def _has_eager_order(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether chains serve such terms, and give eager's sums on seeded data."""
    splits_in_eager = rows * width * dtype.itemsize >= 2**31
    if width % 8 or not 128 <= width <= WIDEST or splits_in_eager or not dtype.is_floating_point:
        return False
    chains = eager_chains(rows, width, device)
    if chains == CHAINS_PER_BLOCK:  # too few to keep the GPU busy
        return False
    with isolated(device):
        generator = torch.Generator(device).manual_seed(0)
        terms = torch.empty(rows, width, dtype=dtype, device=device).normal_(generator=generator).pow_(3)
        running = torch.zeros(chains, width, dtype=torch.float32, device=device)
        for part in terms.split(chains):
            running[: len(part)] += part
        sums = running.new_empty(1, width)
        _merger(chains, CHAINS_PER_BLOCK, width, 0, device)(running, sums)
        return same_bits(sums, column_sum(terms))


def bind(
    job: Job,
    summed: Store,
    shape: LaunchShape,
    device: torch.device,
    bind_chains: Callable[[Sequence[Job], Chains], Launch],
) -> Launch:
    """Both kernels. The first has the running sums in the result's slot, and as its first tensor."""
    slot, width = summed.columns.slot, summed.columns.count
    chains, result = chains_of(job.rows, width, shape, device), job.operands[slot]
    operands = [operand._replace(tensor=operand.tensor + 1) for operand in job.operands]
    operands[slot] = Operand(0, 0, result.row_strides, 1)
    run_chains = bind_chains([job._replace(operands=tuple(operands))], chains)
    parts = CHAINS_PER_BLOCK if chains.places == chains.count else 4 if shape.rows_per_block % 4 else 1
    merge = _merger(chains.count, parts, width, result.offset, device)

    def launch(*tensors: Tensor) -> bool:
        sums = tensors[result.tensor]
        running = sums.new_empty((chains.places, width))
        return run_chains(running, *tensors) and merge(running, sums)

    return launch


def source(quads: int) -> str:
    return f'constexpr int kQuads = {quads}, kWorkers = {MERGING_THREADS // quads};\n#include "column_sums.cu"\n'


def _merger(chains: int, parts: int, width: int, offset: int, device: torch.device) -> Launch:
    """The first kernel leaves so many `parts` of the sum of each of eager's blocks."""
    quads = 2 if width <= 1024 else 8  # narrow rows would leave most of the GPU idle
    pointers = [Pointer(0, 0), Pointer(1, 8, 4 * offset, VECTOR_BYTES - 1)]
    arguments = struct.pack("16x3i0P", chains // CHAINS_PER_BLOCK, parts, width // 4)
    block = quads, MERGING_THREADS // quads
    return _function(quads, device).bind(-(-width // (4 * quads)), block, arguments, pointers)


@cache
def _function(quads: int, device: torch.device) -> LoadedKernel:
    return LoadedKernel.load(nvrtc.cubin(source(quads), nvrtc.architecture(device)), "column_sums", device.index)
