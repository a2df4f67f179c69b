"""What a kernel knows of its operands when it is compiled, and the bytes that tell it the rest at each launch."""

from __future__ import annotations

import math
import struct
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

from ...program.program import Program, Slot
from ..interface import VECTOR_BYTES, Job, Operand, Pointer, Task

MAX_LAYOUTS = 256  # that are remembered
NEAR = 2**32 - 2**16  # counts below this fit in 32 bits, with room for a block's surplus threads


class ArgumentLayout(NamedTuple):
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


def layout_of(task: Task) -> ArgumentLayout:
    # A new length mostly changes only the levels' sizes.
    outlines = tuple([(job.operands, tuple([count > 1 for count in job.levels])) for job in task.jobs])
    layout, widest = _layout(task.program, outlines, task.aligned)
    return layout._replace(far=True) if max([job.rows for job in task.jobs]) * widest >= NEAR else layout


@lru_cache(MAX_LAYOUTS)
def _layout(
    program: Program, outlines: tuple[tuple[tuple[Operand, ...], tuple[bool, ...]], ...], aligned: bool
) -> tuple[ArgumentLayout, int]:
    """For jobs of few rows, with these operands and these levels in use. Also the widest slot's width."""
    alignments, longest, slots = [], 0, program.inputs + program.results
    for index, slot in enumerate(slots):
        size = slot.dtype.itemsize
        # The self-check gives the same kernel rows without gaps.
        alignment = math.gcd(VECTOR_BYTES if aligned else size, slot.width * size)
        for operands, in_use in outlines:
            _, offset, row_strides, column_stride = operands[index]
            longest = max(longest, max(column_stride, *row_strides) * size)
            if column_stride != 1 and slot.width > 1:
                alignment = 0
            elif alignment:
                alignment = math.gcd(alignment, math.gcd(offset, *compress(row_strides, in_use)) * size)
        alignments.append(alignment)
    levels = max(len(in_use) for _, in_use in outlines)
    layout = ArgumentLayout(len(outlines), levels, tuple(alignments), aligned, longest >= NEAR)
    return layout, max(slot.width for slot in slots)


class Packer:
    """Makes `Arguments` of csrc/cuda/row.cuh."""

    def __init__(self, program: Program, layout: ArgumentLayout) -> None:
        self._layout, self._slots, self._constants = layout, program.slots, program.constant_count
        slots = len(self._slots)
        strides = layout.levels * slots + (slots if layout.reads_column_strides else 1)
        index = "Q" if layout.far else "I"
        self._job = struct.Struct(
            f"{8 * slots}x{strides}{index}2If{max(self._constants, 1)}f{3 * layout.levels + 2}I0P"
        )
        self._strides = lru_cache(MAX_LAYOUTS)(self._find_strides)
        self.pointers = lru_cache(MAX_LAYOUTS)(self._find_pointers)

    def pack(self, job: Job, blocks: int, mean_factor: float, chains: Chains = NO_CHAINS) -> bytes:
        """One job's part, with null pointers."""
        constants = job.constants[: self._constants] or (0.0,)
        levels = (1,) * (self._layout.levels - len(job.levels)) + job.levels
        divisions = [field for size in levels for field in _level(size)]
        strides = self._strides(job.operands)
        return self._job.pack(*strides, job.rows, blocks, mean_factor, *constants, *divisions, *chains)

    def _find_strides(self, operands: tuple[Operand, ...]) -> list[int]:
        levels, slots = self._layout.levels, len(self._slots)
        strides = [0] * (levels * slots + (slots if self._layout.reads_column_strides else 1))
        for index, (slot, operand) in enumerate(zip(self._slots, operands, strict=False)):
            size = slot.dtype.itemsize
            for level, stride in enumerate(operand.row_strides, levels - len(operand.row_strides)):
                strides[level * slots + index] = stride * size
            if self._layout.reads_column_strides:
                strides[levels * slots + index] = operand.column_stride * size
        return strides

    def _find_pointers(self, operands: tuple[Operand, ...], job_number: int) -> list[Pointer]:
        start = job_number * self._job.size
        return [
            Pointer(operand.tensor, start + 8 * index, operand.offset * slot.dtype.itemsize, self._mask(slot))
            for index, (slot, operand) in enumerate(zip(self._slots, operands, strict=False))
        ]

    def _mask(self, slot: Slot) -> int:
        return VECTOR_BYTES - 1 if self._layout.aligned and slot.width > 1 else 0


def _level(size: int) -> tuple[int, int, int]:
    """Granlund and Montgomery's division by a multiplication, for numbers below 2^31."""
    shift = (size - 1).bit_length()
    return size, (((1 << shift) - size) << 32) // size + 1, shift
