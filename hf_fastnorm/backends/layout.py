"""Where each row of each operand lies in memory."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .errors import Declined
from .variant import PARAMETERS, ROW_SCALARS

MOST_LEVELS = 4  # kMostLevels in csrc/arguments.h
VECTOR_BYTES = 16
VECTOR_ELEMENTS = 8


class Operand(NamedTuple):
    dtype: torch.dtype
    strides: tuple[int, ...]  # one for each dimension of the geometry, 0 where the operand is broadcast


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))


def is_row_major(tensor: Tensor) -> bool:
    """Whether the dimensions lie in their own order, gaps allowed. Eager's results are then contiguous."""
    sizes, strides = tensor.shape, tensor.stride()
    extents = [size * stride for size, stride in zip(sizes[1:], strides[1:], strict=True)]
    # Eager passes on the stride of a dimension of size 1, which is then arbitrary.
    nested = (
        outer == inner or (outer > inner and size > 1)
        for size, outer, inner in zip(sizes, strides, extents, strict=False)
    )
    return (strides[-1] == 1 or (strides[-1] > 1 and sizes[-1] > 1)) and all(nested)


def has_innermost_rows(tensor: Tensor) -> bool:
    """Whether the last dimension varies fastest in memory."""
    *outer, last = tensor.stride()
    slower = all(stride > last for size, stride in zip(tensor.shape, outer, strict=False) if size > 1 and stride)
    return tensor.shape[-1] == 1 or (last > 0 and slower)


class Geometry(NamedTuple):
    shape: tuple[int, ...]  # the last dimension is one row
    operands: Mapping[str, Operand]
    order: tuple[int, ...]  # the other dimensions, as row numbers count them: innermost first
    chains: int = 0  # rows of "partial_sums", if that is an operand (column_sums.py)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    def has_aligned_rows(self) -> bool:
        """Whether every row starts on a vector boundary, if its tensor does, and is contiguous."""
        vector = math.gcd(self.width, VECTOR_ELEMENTS)
        sizes, strides = self.levels()
        return all(
            operand.strides[-1] == 1 and all(stride % vector == 0 for stride in strides[name][: len(sizes)])
            for name, operand in self.operands.items()
            if name not in ROW_SCALARS
        )

    def is_dense(self) -> bool:
        """Whether all rows share one weight, and the other tensors' rows follow one another without gaps."""
        sizes, strides = self.levels()
        expected = {
            name: 0 if name in PARAMETERS else self.width for name in strides.keys() - ROW_SCALARS - {"partial_sums"}
        }
        return len(sizes) == 1 and (self.rows == 1 or all(strides[name][0] == expected[name] for name in expected))

    def levels(self) -> tuple[list[int], dict[str, list[int]]]:
        """Merges dimensions that every operand steps through evenly. Returns their sizes and the strides."""
        sizes: list[int] = []
        strides: dict[str, list[int]] = {name: [] for name in self.operands}
        for dim in (dim for dim in self.order if self.shape[dim] > 1):
            steps = {name: operand.strides[dim] for name, operand in self.operands.items()}
            if sizes and all(steps[name] == sizes[-1] * strides[name][-1] for name in steps):
                sizes[-1] *= self.shape[dim]
                continue
            sizes.append(self.shape[dim])
            for name, step in steps.items():
                strides[name].append(step)
        if len(sizes) > MOST_LEVELS:
            raise Declined(f"the rows are scattered over more than {MOST_LEVELS} dimensions: call .contiguous() first")
        return sizes or [1], {name: padded(steps, 0) for name, steps in strides.items()}

    def mean_factor(self, width: int) -> float:
        """Eager CUDA's stand-in for 1 / width."""
        return float(np.float32(self.rows) / np.float32(self.rows * width))

    def alignment_masks(self) -> bytes:
        return bytes(0 if name in ROW_SCALARS else VECTOR_BYTES - 1 for name in self.operands)

    def pack(self, slots: Sequence[str], eps: float, scale: float, mean_factor: float) -> bytes:
        """`Arguments` of csrc/arguments.h, with null pointers."""
        sizes, strides = self.levels()
        row_strides = np.zeros((MOST_LEVELS, len(slots)), np.int64)
        column_strides = np.zeros(len(slots), np.int64)
        for name, operand in self.operands.items():
            row_strides[:, slots.index(name)] = [stride * operand.dtype.itemsize for stride in strides[name]]
            column_strides[slots.index(name)] = operand.strides[-1] * operand.dtype.itemsize
        head = struct.pack(f"{8 * len(slots)}xqfffi", self.rows, eps, scale, mean_factor, len(sizes))
        return (
            head + row_strides.tobytes() + struct.pack(f"{MOST_LEVELS}q", *padded(sizes, 1)) + column_strides.tobytes()
        )


def padded(values: list[int], filler: int) -> list[int]:
    return values + [filler] * (MOST_LEVELS - len(values))


def operand_in(shape: Sequence[int], dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int]) -> Operand:
    """A tensor with these sizes and strides, broadcast to `shape`."""
    own = tuple(
        stride if size == whole else 0
        for size, stride, whole in zip(sizes, strides, shape[len(shape) - len(sizes) :], strict=True)
    )
    return Operand(dtype, (0,) * (len(shape) - len(own)) + own)


def geometry_of(
    shape: Sequence[int],
    operands: Mapping[str, Operand],
    leading_strides: Sequence[int],
    group_width: int | None = None,
) -> Geometry:
    """Rows are numbered in the memory order of `leading_strides`. Each group of a grouped norm is a row."""
    order = tuple(sorted(range(len(shape) - 1), key=lambda dim: (leading_strides[dim], -dim)))
    if group_width is None:
        return Geometry(tuple(shape), operands, order)
    grouped = {
        name: Operand(dtype, (*strides[:-1], strides[-1] * group_width, strides[-1]))
        for name, (dtype, strides) in operands.items()
    }
    return Geometry((*shape[:-1], shape[-1] // group_width, group_width), grouped, (len(shape) - 1, *order))
