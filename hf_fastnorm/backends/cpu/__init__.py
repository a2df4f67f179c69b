"""The CPU back end: programs become instructions for the interpreter in csrc/cpu."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache

import torch

from ... import native
from ...errors import Declined
from ...program.program import Program
from ..interface import MAX_LEVELS, Job, Launch, Pointer, Task, packed
from .assembler import assemble
from .expressions import Dag
from .expressions import supports as supports

NAME = "cpu"

WIDEST = 1 << 20
EAGER_GRAIN = 32768  # eager shares the sum of a single row among threads from this width
ADDRESS_BYTES = 8


def missing() -> str | None:
    return native.failure


def serves(device: torch.device) -> bool:
    return device.type == "cpu"


def build(task: Task) -> CpuKernel:
    slots = task.program.slots
    with_gaps = frozenset(
        index
        for job in task.jobs
        for index, operand in enumerate(job.operands)
        if operand.column_stride != 1 and slots[index].width > 1
    )
    one_row = any(job.rows == 1 for job in task.jobs)
    # With one row, even a shared input may be the memory of a result.
    overwritten = frozenset(
        index for index, slot in enumerate(task.program.inputs if task.in_place else ()) if one_row or not slot.shared
    )
    kernel = _kernel(task.program, with_gaps, overwritten)
    if task.exact and one_row and kernel.widest_sum >= EAGER_GRAIN:
        raise Declined(f"eager's sum of a single row of {EAGER_GRAIN} or more depends on its thread count")
    return kernel


class CpuKernel:
    def __init__(self, program: Program, with_gaps: frozenset[int], overwritten: frozenset[int]) -> None:
        if max(slot.width for slot in program.slots) > WIDEST:
            raise Declined(f"rows are wider than {WIDEST}")
        dag = Dag(program)
        try:
            self._code = assemble(dag, with_gaps, overwritten)
        except RecursionError:
            raise Declined("the program has too long a chain of steps") from None
        self._literals = tuple(dag.literals)
        self._tables = dag.tables  # launches hold only their addresses: tables.py keeps them for good
        self._sizes = tuple(slot.dtype.itemsize for slot in program.slots)
        sums = [step for step in program.steps if step.operation in ("sum", "mean")]
        self.widest_sum = max((program.steps[step.inputs[0]].width for step in sums), default=0)

    def bind(self, jobs: Sequence[Job]) -> Launch:
        addresses: list[int] = []
        pointers: list[Pointer] = []
        described = []
        for job in jobs:
            addresses += [table.data_ptr() for table in self._tables]
            strides = [0] * (len(self._tables) * (1 + MAX_LEVELS))

            # The interpreter wants the fastest level first, and forms its batches there.
            levels = [level for level in reversed(range(len(job.levels))) if job.levels[level] != 1]
            unused = MAX_LEVELS - len(levels)
            for operand, size in zip(job.operands, self._sizes, strict=False):
                pointers.append(Pointer(operand.tensor, len(addresses) * ADDRESS_BYTES, operand.offset * size))
                addresses.append(0)
                strides.append(operand.column_stride * size)
                strides += [operand.row_strides[level] * size for level in levels] + [0] * unused
            sizes = [job.levels[level] for level in levels] + [1] * unused
            described.append((sizes, _pack("q", strides), _pack("f", self._literals + job.constants)))

        launch: Launch = native.extension.bind_cpu(
            *self._code, described, _pack("Q", addresses), packed(pointers), torch.get_num_threads
        )
        return launch


def _pack(kind: str, numbers: Sequence[float]) -> bytes:
    return struct.pack(f"{len(numbers)}{kind}", *numbers)


_kernel = cache(CpuKernel)
