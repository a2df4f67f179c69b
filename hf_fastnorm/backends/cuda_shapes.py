"""How our own threads share a row. Any shape gives the same bits; these were the fastest on Hopper."""

from __future__ import annotations

import math
from typing import NamedTuple

from .cuda_order import Order, ceil_power_of_two
from .variant import Variant

WARP = 32
FEW_ROWS = 256  # up to here a launch is bound by latency, so each row gets all the threads it can use
WIDEST_STAGED = 8192  # 32 KB of shared memory
PREFETCHED_BYTES = 8 << 20
REGISTERS, MOST_THREADS = 65536, 2048  # of a multiprocessor


class Shape(NamedTuple):
    vector: int  # columns that a thread moves at a time
    threads: int  # for each row
    rows_per_block: int = 1
    resident: bool = True  # the row stays in registers; otherwise it is read again
    early_weights: bool = False  # loaded along with the row, at the cost of registers
    least_blocks: int = 1  # for each multiprocessor, which caps the registers
    prefetch_rows: int = 0  # how far ahead a row is fetched into the L2 cache


def widest_vector(variant: Variant) -> int:
    widest_element = max(
        dtype.itemsize for name, dtype in variant.dtypes if name in ("x", "residual", "grad", "output")
    )
    return math.gcd(16 // widest_element, variant.width, variant.measured_width)


def shape_of(variant: Variant, order: Order, rows: int) -> Shape:
    vector = min(widest_vector(variant), order.round_width)
    if vector < order.lane_vector:  # ragged rows: one thread for each of eager's lanes
        return Shape(1, order.lanes * order.groups, resident=False)
    few = rows <= FEW_ROWS and not variant.has("partial_sums")
    vector, threads = (_for_latency if few else _for_bandwidth)(variant, order, vector)

    steps = -(-variant.width // (threads * vector))
    registers = _registers(variant, threads, steps * vector)
    if steps > 32 or registers > min(192, REGISTERS // threads):
        threads = order.round_width // vector
        return Shape(vector, threads, max(1, WARP // threads), resident=False)
    if few:
        return Shape(vector, threads, max(1, WARP // threads), early_weights=steps <= 8)
    rows_per_block = 4 * WARP // threads if threads <= WARP else 1
    block = threads * rows_per_block
    least_blocks = min(REGISTERS // registers, MOST_THREADS) // block if variant.aligned else 1
    # Few such rows fit on a multiprocessor, so memory would idle while they are worked on: 94% against 92% at 16384.
    long_chains = variant.recipe.is_torch_operator and variant.width >= 8192 and not variant.has("residual")
    prefetch_rows = PREFETCHED_BYTES // (variant.width * dict(variant.dtypes)["x"].itemsize) if long_chains else 0
    return Shape(vector, threads, rows_per_block, least_blocks=least_blocks, prefetch_rows=prefetch_rows)


def _most_threads(variant: Variant, order: Order, vector: int) -> int:
    """Only terms that go through shared memory can be loaded by more threads than eager has lanes."""
    stages = not variant.recipe.is_torch_operator and variant.width <= WIDEST_STAGED
    return 512 if stages else order.round_width // vector


def _for_latency(variant: Variant, order: Order, vector: int) -> tuple[int, int]:
    if variant.recipe.is_torch_operator:  # one warp saves a barrier: 0.9 µs against 1.7 at width 128
        return order.lane_vector, WARP if variant.width <= 512 else order.lanes * order.groups
    if order.lane_vector == 4 and variant.width > 4 * order.round_width:  # 32 x 4096: 1.4 µs against 1.6 with 8 columns
        return 4, min(ceil_power_of_two(variant.width // 8), _most_threads(variant, order, 4))
    return vector, order.round_width // vector


def _for_bandwidth(variant: Variant, order: Order, vector: int) -> tuple[int, int]:
    width, recipe = variant.width, variant.recipe
    if order.lane_vector == 1 and not recipe.is_torch_operator:
        return vector, order.round_width // vector
    if order.lane_vector == 1:
        return 1, min(max(ceil_power_of_two(width) // 8, WARP), 512)
    if width <= 64 and vector == 8:  # 95% of copy bandwidth against 80% with 8 threads
        return 8, 4

    # Columns for each thread. With half as many, RMSNorm at width 1152 falls from 100% to 90%.
    share = 40
    if variant.has("partial_sums"):
        share = 16  # each also takes a register for its running sum
    elif recipe.is_torch_operator:
        share = 48  # fewer threads, fewer shuffles in the merge tree
    elif recipe.finds_scale and width <= 4096 and not variant.has("residual"):
        share = max(share, width // WARP)  # one warp needs no barriers: 93% against 90%
    threads = min(max(ceil_power_of_two(-(-width // share)), 8), _most_threads(variant, order, 4))
    # Four columns at a time keep a warp's loads and its shared-memory stores on distinct banks.
    return vector if recipe.is_torch_operator and threads == WARP else 4, threads


def _registers(variant: Variant, threads: int, columns: int) -> int:
    """Enough not to spill. Uncapped, the compiler takes twice that, and RMSNorm at 4096 falls from 99% to 92%."""
    streams = ["x", "residual", "gate", "grad", "partial_sums"] + ["bias"] * (variant.recipe.kind == "rms")
    held = columns * sum(dtype.itemsize for name, dtype in variant.dtypes if name in streams) // 4
    if variant.recipe.add == "scaled_residual":
        held += columns  # the norm's input beside the parts of the stored sum, which rounds otherwise
    elif variant.recipe.finds_scale or variant.recipe.gate == "before" or variant.recipe.add != "rounded":
        held = max(held, columns + 8)  # the row is held in float32
    registers = (held + 32 + 16 * (not variant.dense)) // 8 * 8
    return max(registers, 80 if variant.backward else 56 if threads > WARP else 0)
