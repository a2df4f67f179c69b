"""Matrix products of few rows, on the loops of csrc/cpu/product_loop.h."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ... import native
from .orders import SumOrder

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # as `FormatCode` numbers them
WIDTH_STEP, TILE, PANEL, MAX_MERGES = 64, 32, 32, 6


class ProductSizes(NamedTuple):
    rows: int
    outputs: int
    width: int
    dtype: torch.dtype
    is_transposed: bool  # the weight lies as [width, outputs]


@cache
def product_loop() -> int:
    """Its address, or 0 if there is none for this processor and this build."""
    return native.extension.product_loop(torch.backends.cpu.get_cpu_capability()) if native.extension else 0


def suits(order: SumOrder, sizes: ProductSizes) -> bool:
    """Whether the loop can follow the order at these sizes, and would gain."""
    gains = sizes.dtype in order.dtypes and sizes.rows in (order.transposed_rows if sizes.is_transposed else order.rows)
    return gains and all(end % TILE == 0 for end in order.chunks.ends(sizes.width))


class ProductKernel:
    """For dense operands of these sizes. `orders` has one for each row: a library may split a call by its rows."""

    def __init__(self, orders: Sequence[SumOrder], sizes: ProductSizes, threads: int) -> None:
        self.orders, self._threads, self._parts = orders, threads, list[tuple[bytes, int, int]]()
        first, size = 0, sizes.dtype.itemsize
        for order, rows in groupby(orders):
            part = sizes._replace(rows=len([*rows]))
            self._parts.append((_packed(order, part), first * sizes.width * size, first * sizes.outputs * size))
            first += part.rows

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor) -> bool:
        """False if it has given up, as on a subnormal number, and left the result undone."""
        return self.at(input.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), result.data_ptr())

    def at(self, x: int, w: int, b: int, y: int) -> bool:
        """The same for their addresses."""
        multiply, loop, threads = native.extension.multiply, product_loop(), self._threads
        for product, into_input, into_result in self._parts:
            if not multiply(loop, product, threads, x + into_input, w, b, y + into_result):
                return False
        return True


def _packed(order: SumOrder, sizes: ProductSizes) -> bytes:
    """`Product` in csrc/cpu/product.h."""
    merges = [number for merge in order.merges for number in merge]
    fields = (
        *(sizes.rows, sizes.outputs, sizes.width, DTYPES.index(sizes.dtype), sizes.is_transposed),
        *(order.sums, order.head, order.is_fused, order.swaps_pairs, order.bias, len(order.merges)),
        *(*merges, *[0] * (2 * MAX_MERGES - len(merges)), *order.chunks.ends(sizes.width)),
    )
    return struct.pack(f"{len(fields)}q", *fields)
