"""A program: the steps that turn one row of each input into one row of each result.

A program knows nothing of shapes, strides or devices, and its constants are only numbered. Slices and concatenations
have no steps: they show in which columns are loaded and stored. Rotating the halves of a head of 64 loads columns
0 to 31 and 32 to 63 apart, and has two stores.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from .operations import STATISTICS

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)


class Columns(NamedTuple):
    """The columns first, first + stride, ... of the tensor in a slot."""

    slot: int
    first: int
    count: int  # type: ignore[assignment]
    stride: int = 1

    @property
    def end(self) -> int:
        return self.first + (self.count - 1) * self.stride + 1

    @property
    def slice(self) -> slice:
        return slice(self.first, self.end, self.stride)


class Step(NamedTuple):
    """Its inputs have its own width, or the width 1, whose one value serves all columns. A statistic's differ."""

    operation: str  # "load", "constant", "quantise", "column_sum", or a name from the tables of operations.py
    inputs: tuple[int, ...]  # earlier steps
    dtype: torch.dtype  # what the result is rounded to
    width: int
    columns: Columns | None = None  # of a load
    constant: int | None = None  # which of the call's constants. It is a float32.


class Store(NamedTuple):
    step: int  # has the slot's dtype, and is as wide as the columns or 1 wide
    columns: Columns


class Slot(NamedTuple):
    """A tensor that the program reads or writes, seen as rows."""

    dtype: torch.dtype
    width: int
    shared: bool = False  # all rows have the same one, as with a weight, or the result of "column_sum"


@dataclass(frozen=True)
class Program:
    inputs: tuple[Slot, ...]
    results: tuple[Slot, ...]  # their slots are numbered after the inputs'. The stores cover each of them once.
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]

    @cached_property
    def statistics(self) -> tuple[int, ...]:
        """The steps that reduce a row. Each has a slot of its own after the results, which only the self-check fills.

        Rounding to half precision hides almost every fault in the order of a sum, so it compares these too.
        """
        return tuple(index for index, step in enumerate(self.steps) if step.operation in STATISTICS)

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return (*self.inputs, *self.results, *(Slot(torch.float32, 1) for _ in self.statistics))

    @cached_property
    def constant_count(self) -> int:
        return sum(step.operation == "constant" for step in self.steps)

    @cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.results, self.steps, self.stores))

    def __hash__(self) -> int:
        return self._hash  # kernels are looked up by their program for each new shape

    def __str__(self) -> str:
        def place(columns: Columns) -> str:
            return f"slot{columns.slot}[{columns.first}:{columns.end}:{columns.stride}]"

        lines = []
        for index, step in enumerate(self.steps):
            inputs = ", ".join(f"v{each}" for each in step.inputs)
            source = place(step.columns) if step.columns else f"{step.operation}({inputs or step.constant})"
            lines.append(f"v{index}: {dtype_name(step.dtype)}[{step.width}] = {source}")
        return "\n".join([*lines, *(f"{place(store.columns)} = v{store.step}" for store in self.stores)])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
