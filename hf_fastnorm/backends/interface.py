"""What a back end is asked for, and what it gives."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import torch

from ..program.program import Program

MAX_LEVELS = 4
MAX_SLOTS = 16
MAX_CONSTANTS = 32
VECTOR_BYTES = 16


class Operand(NamedTuple):
    """Where a slot's rows lie in one of the launch's tensors. All counts are in elements."""

    tensor: int
    offset: int
    row_strides: tuple[int, ...]  # one for each level, 0 where the tensor is broadcast
    column_stride: int


class Job(NamedTuple):
    """One run of a program over all its rows."""

    # A row's number has one digit for each of these 1 to MAX_LEVELS sizes, the last varying fastest. Where the
    # program has statistics, that is the order in which eager PyTorch would have the rows in memory.
    levels: tuple[int, ...]
    operands: tuple[Operand, ...]  # by slot. Those of the statistics are all there or all left off.
    constants: tuple[float, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.levels)


class Task(NamedTuple):
    """What one launch must do."""

    program: Program
    jobs: tuple[Job, ...]  # one, or two that do not depend on each other, such as queries and keys
    device: torch.device
    aligned: bool = True  # every tensor starts on a multiple of VECTOR_BYTES, except those of slots of width 1
    exact: bool = True  # sums in eager's order for this row count, not in the batch-invariant one
    in_place: bool = False  # a result may be the very memory of an input, row for row and column for column


# Takes the tensors. Returns False, having run nothing, if one has no memory or is less aligned than the task's were.
Launch = Callable[..., bool]


class Kernel(Protocol):
    def bind(self, jobs: Sequence[Job]) -> Launch:
        """For the jobs that it was built for, or as many with one level of aligned rows without gaps."""


class Backend(Hashable, Protocol):
    """A package beside this file."""

    NAME: str

    def missing(self) -> str | None:
        """What keeps this back end from running on this machine at all."""

    def serves(self, device: torch.device) -> bool: ...

    def supports(self, operation: str, dtype: torch.dtype) -> bool:
        """Whether it gives torch's bits for a step of this dtype, whatever the layout. If not, torch runs that step."""

    def build(self, task: Task) -> Kernel:
        """The same object for as long as the code is the same. Raises `Declined`."""


class Pointer(NamedTuple):
    """An address that the extension writes into a kernel's arguments at each launch (csrc/host/launch.h)."""

    tensor: int
    position: int  # in the arguments, in bytes
    offset: int = 0  # added to the tensor's address, in bytes
    mask: int = 0  # bits of the tensor's address that must be clear


def packed(pointers: Sequence[Pointer]) -> bytes:
    return struct.pack(f"{4 * len(pointers)}q", *chain.from_iterable(pointers))
