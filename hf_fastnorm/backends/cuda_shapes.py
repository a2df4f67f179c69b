"""How our own threads share a row. Any shape gives the same bits; these are the fastest that were measured."""

from __future__ import annotations

import math
from typing import NamedTuple

from .cuda_order import Order, ceil_power_of_two
from .variant import Variant

WARP = 32
FEW_ROWS = 256  # up to here a launch is bound by latency, so each row gets all the threads it can use
MOST_HELD_WORDS = 128  # of a row, in one thread's registers
WIDEST_STAGED = 8192  # 32 KB of shared memory


class Shape(NamedTuple):
    vector: int  # columns that a thread moves at a time
    threads: int  # for each row
    rows_per_block: int = 1
    resident: bool = True  # the row stays in registers; otherwise it is read again
    early_weights: bool = False  # loaded along with the row, at the cost of registers
    least_blocks: int = 1  # for each multiprocessor, which caps the registers


def widest_vector(variant: Variant) -> int:
    widest_element = max(dtype.itemsize for name, dtype in variant.dtypes if name in ("x", "residual", "output"))
    return math.gcd(16 // widest_element, variant.width, variant.measured_width)


def shape_of(variant: Variant, order: Order, rows: int) -> Shape:
    vector, width = widest_vector(variant), variant.width
    if vector < order.lane_vector:
        return Shape(1, order.lanes * order.groups, resident=False)
    if variant.recipe.is_torch_operator and order.lane_vector == 1:
        vector = 1
    vector = min(vector, order.round_width)
    if variant.recipe.is_torch_operator and (width > 1024 or rows <= FEW_ROWS):
        vector = order.lane_vector

    threads = order.round_width // vector
    steps = -(-width // order.round_width)
    can_stage = not variant.recipe.is_torch_operator and order.lane_vector == 4 and variant.measured_width <= WIDEST_STAGED
    if can_stage and steps > (4 if rows <= FEW_ROWS else 8):
        wanted = ceil_power_of_two(-(-width // vector)) // (1 if rows <= FEW_ROWS else 4)
        threads = min(max(wanted, 2 * threads, order.lanes * order.groups), 512)
    elif rows > FEW_ROWS and order.lane_vector * order.lanes >= vector:
        while threads > 4 and width <= threads * vector * (3 if variant.recipe.is_torch_operator else 1) and order.lanes >= 32:
            threads //= 2
    if threads <= WARP and threads * max(vector // order.lane_vector, 1) > order.lanes and threads < WARP:
        threads = WARP

    steps = -(-width // (threads * vector))
    streams = sum(dtype.itemsize for name, dtype in variant.dtypes if name in ("x", "residual", "gate"))
    resident = steps * vector * streams // 4 <= min(MOST_HELD_WORDS, 32768 // threads) and steps <= 32
    if not resident and threads * vector < order.round_width:
        threads = order.round_width // vector
    rows_per_block = max(1, (WARP if rows <= FEW_ROWS else 128) // threads) if threads <= WARP else 1
    if threads * vector > order.round_width:
        rows_per_block = 1
    return Shape(vector, threads, rows_per_block, resident, early_weights=rows <= FEW_ROWS and resident and steps <= 8)
