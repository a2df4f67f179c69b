"""What a kernel knows of its operands when it is compiled, and the bytes that tell it the rest at each launch."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from ...program.program import Program, Slot
from ..interface import VECTOR_BYTES, Job, Pointer, Task

NEAR = 2**32 - 2**16  # counts below this fit in 32 bits, with room for a block's surplus threads


class Layout(NamedTuple):
    jobs: int
    levels: int
    # For each input and result: all its rows start on a multiple of so many bytes. 0 if its columns have gaps.
    alignments: tuple[int, ...]
    aligned: bool  # as in `Task`
    far: bool  # strides or thread numbers need 64 bits

    @property
    def reads_column_strides(self) -> bool:
        return 0 in self.alignments


class Chains(NamedTuple):
    """The running sums of a column sum, and the places in the grid that work through them (csrc/cuda/chains.cuh)."""

    count: int  # type: ignore[assignment]
    places: int


NO_CHAINS = Chains(0, 0)


def layout_of(task: Task) -> Layout:
    alignments, longest = [], 0
    for index, slot in enumerate(task.program.inputs + task.program.results):
        size = slot.dtype.itemsize
        # The self-check gives the same kernel rows without gaps.
        alignment = math.gcd(VECTOR_BYTES if task.aligned else size, slot.width * size)
        for job in task.jobs:
            _, offset, row_strides, column_stride = job.operands[index]
            longest = max(longest, job.rows * slot.width, max(column_stride, *row_strides) * size)
            if column_stride != 1 and slot.width > 1:
                alignment = 0
            elif alignment:
                used = (stride for stride, count in zip(row_strides, job.levels, strict=True) if count > 1)
                alignment = math.gcd(alignment, math.gcd(offset, *used) * size)
        alignments.append(alignment)
    levels = max(len(job.levels) for job in task.jobs)
    return Layout(len(task.jobs), levels, tuple(alignments), task.aligned, longest >= NEAR)


class Packer:
    """Makes `Arguments` of csrc/cuda/row.cuh."""

    def __init__(self, program: Program, layout: Layout) -> None:
        self._layout, self._slots, self._constants = layout, program.slots, program.constant_count
        slots = len(self._slots)
        strides = layout.levels * slots + (slots if layout.reads_column_strides else 1)
        index = "Q" if layout.far else "I"
        self._job = struct.Struct(f"{8 * slots}x{strides}{index}4If{max(self._constants, 1)}f{3 * layout.levels}I0P")

    def pack(self, job: Job, blocks: int, mean_factor: float, chains: Chains = NO_CHAINS) -> bytes:
        """One job's part, with null pointers."""
        levels, slots = self._layout.levels, len(self._slots)
        missing = levels - len(job.levels)
        strides = [0] * (levels * slots + (slots if self._layout.reads_column_strides else 1))
        for index, (slot, operand) in enumerate(zip(self._slots, job.operands, strict=False)):
            size = slot.dtype.itemsize
            for level, stride in enumerate(operand.row_strides, missing):
                strides[level * slots + index] = stride * size
            if self._layout.reads_column_strides:
                strides[levels * slots + index] = operand.column_stride * size
        constants = job.constants[: self._constants] or (0.0,)
        divisions = (field for size in (1,) * missing + job.levels for field in _level(size))
        return self._job.pack(*strides, job.rows, blocks, *chains, mean_factor, *constants, *divisions)

    def pointers(self, job: Job, number: int) -> list[Pointer]:
        start = number * self._job.size
        return [
            Pointer(operand.tensor, start + 8 * index, operand.offset * slot.dtype.itemsize, self._mask(slot))
            for index, (slot, operand) in enumerate(zip(self._slots, job.operands, strict=False))
        ]

    def _mask(self, slot: Slot) -> int:
        return VECTOR_BYTES - 1 if self._layout.aligned and slot.width > 1 else 0


def _level(size: int) -> tuple[int, int, int]:
    """Granlund and Montgomery's division by a multiplication, for numbers below 2^31."""
    shift = (size - 1).bit_length()
    return size, (((1 << shift) - size) << 32) // size + 1, shift
