"""The orders in which torch's libraries sum a matrix product on a CPU. `python tests/product_order.py` prints one.

A row is cut into chunks. In a chunk, column c goes to sum c % `sums`, and those are then merged. The chunks' results
are added in turn. No row here is trusted: product_check.py finds which one, if any, torch takes for each kind of call.
"""

from __future__ import annotations

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import torch

FLOAT, BFLOAT, HALF = torch.float32, torch.bfloat16, torch.float16
MAX_ROWS = 128


class Bias(IntEnum):
    LAST = 0
    AFTER_FIRST_CHUNK = 1
    FIRST = 2  # it is what the first sum starts from


class Chunks(NamedTuple):
    size: int = 1 << 62
    halved_above: int = 1 << 62  # a row that is wider, but within two chunks, is cut in the middle
    halves_the_rest: bool = False  # so is the end of a longer row

    def ends(self, width: int) -> list[int]:
        ends = [*range(self.size, width, self.size), width]
        if width > self.halved_above and (len(ends) <= 2 or self.halves_the_rest):
            start = ends[-3] if len(ends) > 2 else 0
            ends[-2:] = (start + width) // 2, width
        return ends


class SumOrder(NamedTuple):
    name: str
    rows: range  # of the calls in which our loop beats that library, with a weight that lies as `nn.Linear`'s does
    transposed_rows: range  # and with one that lies as `Conv1D`'s does
    dtypes: tuple[torch.dtype, ...]
    sums: int = 1
    # Each is a distance and a count: sum i gains, in turn, sums i + distance, i + 2 * distance and so on.
    merges: tuple[tuple[int, int], ...] = ()
    chunks: Chunks = Chunks()
    bias: Bias = Bias.LAST
    is_fused: bool = True  # a product is not rounded before it is added
    head: int = 0  # so many columns at the start all go to the first sum
    swaps_pairs: bool = False  # the columns come as 1, 0, 3, 2


def _halves(sums: int) -> tuple[tuple[int, int], ...]:
    return tuple((sums >> level, 2) for level in range(1, sums.bit_length()))


def _rows(first: int = 1, last: int = MAX_ROWS) -> range:
    return range(first, last + 1)


_NONE = range(0)
_blocked = partial(SumOrder, dtypes=(FLOAT,), bias=Bias.AFTER_FIRST_CHUNK)
_in_pairs = partial(SumOrder, dtypes=(BFLOAT,), swaps_pairs=True)
_rounded = partial(SumOrder, dtypes=(FLOAT,), is_fused=False)

ORDERS = (
    SumOrder("torch's dot", _rows(), _NONE, (BFLOAT, HALF), 64, _halves(64)),
    SumOrder("torch's addmm", _NONE, _rows(), (BFLOAT, HALF), 4, ((1, 4),)),
    _in_pairs("oneDNN with AVX-512", _rows(), _rows(4, 32), chunks=Chunks(768, halved_above=384)),
    _in_pairs("oneDNN with AVX512-BF16, one row or narrow rows", _rows(1, 8), _NONE, chunks=Chunks(512)),
    _in_pairs("oneDNN with AVX512-BF16", _rows(2, 8), _NONE, chunks=Chunks(1024)),
    _blocked("MKL on AMD", _rows(4, 64), _rows(4, 32), chunks=Chunks(192, halved_above=192)),
    _rounded("MKL on AMD, one row", _rows(1, 1), _NONE, sums=4, merges=_halves(4), head=4),
    _rounded("MKL on AMD, few rows", _rows(1, 32), _NONE, sums=4, merges=_halves(4)),
    _rounded("MKL on AMD, transposed", _NONE, _rows(2, 32), bias=Bias.FIRST),
    _blocked("MKL with AVX-512", _rows(4, 48), _NONE, chunks=Chunks(384, halved_above=384)),
    SumOrder("MKL with AVX-512, few rows", _rows(4, 15), _NONE, (FLOAT,), 16, ((4, 4), (1, 2), (2, 2))),
    _blocked("MKL with AVX2", _rows(4, 32), _NONE, chunks=Chunks(256, halved_above=256, halves_the_rest=True)),
)
