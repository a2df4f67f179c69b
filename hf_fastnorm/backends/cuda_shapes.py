"""How our own threads share a row. Any shape gives the same bits; these were the fastest on Hopper."""

from __future__ import annotations

import math
from typing import NamedTuple

from .cuda_order import Order, ceil_power_of_two
from .variant import Variant

WARP = 32
FEW_ROWS = 256  # up to here a launch is bound by latency, so each row gets all the threads it can use
WIDEST_STAGED = 8192  # 32 KB of shared memory
REGISTERS = 65536  # of a multiprocessor


class Shape(NamedTuple):
    vector: int  # columns that a thread moves at a time
    threads: int  # for each row
    rows_per_block: int = 1
    resident: bool = True  # the row stays in registers; otherwise it is read again
    early_weights: bool = False  # loaded along with the row, at the cost of registers
    least_blocks: int = 1  # for each multiprocessor, which caps the registers


def widest_vector(variant: Variant) -> int:
    widest_element = max(dtype.itemsize for name, dtype in variant.dtypes if name in ("x", "residual", "grad", "output"))
    return math.gcd(16 // widest_element, variant.width, variant.measured_width)


def held_words(variant: Variant, columns: int) -> int:
    """The registers that a thread's share of the row takes when all its loads are in flight."""
    streams = ("x", "residual", "gate", "grad", "sum_grad", "partial_sums")
    return columns * sum(dtype.itemsize for name, dtype in variant.dtypes if name in streams) // 4


def shape_of(variant: Variant, order: Order, rows: int) -> Shape:
    vector = min(widest_vector(variant), order.round_width)
    if vector < order.lane_vector:  # ragged rows: one thread for each of eager's lanes
        return Shape(1, order.lanes * order.groups, resident=False)
    few = rows <= FEW_ROWS and not variant.has("partial_sums")
    vector, threads = (_for_latency if few else _for_bandwidth)(variant, order, vector)

    steps = -(-variant.width // (threads * vector))
    words = held_words(variant, steps * vector)
    if steps > 32 or words > min(160, REGISTERS // 2 // threads):
        return Shape(vector, order.round_width // vector, max(1, WARP * vector // order.round_width), resident=False)
    if few:
        return Shape(vector, threads, max(1, WARP // threads), early_weights=steps <= 8)
    rows_per_block = 128 // threads if threads <= WARP else 1
    if variant.has("partial_sums"):
        rows_per_block = min(rows_per_block, 16)  # must divide the number of chains
    return Shape(vector, threads, rows_per_block)


def _can_stage(variant: Variant, order: Order) -> bool:
    return not variant.recipe.is_torch_operator and order.lane_vector == 4 and variant.width <= WIDEST_STAGED


def _for_latency(variant: Variant, order: Order, vector: int) -> tuple[int, int]:
    width = variant.width
    if variant.recipe.is_torch_operator:
        return order.lane_vector, WARP if width <= 512 else order.lanes * order.groups
    if _can_stage(variant, order) and width > 4 * order.round_width:
        return 4, min(max(ceil_power_of_two(width // 8), 2 * order.lanes * order.groups), 512)
    return vector, order.round_width // vector


def _for_bandwidth(variant: Variant, order: Order, vector: int) -> tuple[int, int]:
    width = variant.width
    if order.lane_vector == 1:
        return (1, min(max(ceil_power_of_two(width) // 8, WARP), 512)) if variant.recipe.is_torch_operator else (vector, order.round_width // vector)
    # About 100 bytes in flight for each thread.
    threads = max(ceil_power_of_two(held_words(variant, width) // 32 + 1), 8)
    threads = min(threads, 256 if _can_stage(variant, order) else order.round_width // 4)
    return 4, threads
