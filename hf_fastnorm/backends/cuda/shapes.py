"""How our own threads share a row. Any shape gives the same bits; these were the fastest on Hopper.

Percentages are of a copy's bandwidth.
"""

from __future__ import annotations

import math
from functools import cache
from operator import itemgetter
from typing import NamedTuple

from ...errors import Declined
from ...program.program import Program
from ..interface import Job
from .order import MOMENTS, Order, ceil_power_of_two, floor_power_of_two
from .stages import is_shared, row_bytes, stages_of

WARP = 32
FEW_ROWS = 256  # up to here a launch is bound by latency, so each row gets all the threads it can use
FEW_ELEMENTS = 1 << 20  # the same, where the rows are not reduced
WIDEST_STAGED = 8192  # 32 KB of shared memory
PREFETCHED_BYTES = 8 << 20
REGISTERS, MAX_THREADS = 65536, 2048  # of a multiprocessor
FLAT_BYTES = 32  # that a thread has in flight
MANY_TABLES = 4


class LaunchShape(NamedTuple):
    vector: int  # columns that a thread moves at a time
    threads: int  # for each row
    rows_per_block: int = 1
    resident: bool = True  # the row stays in registers; otherwise it is read again
    early_weights: bool = False  # loaded along with the row, at the cost of registers
    least_blocks: int = 1  # for each multiprocessor, which caps the registers. 0 leaves that to the compiler.
    prefetch_rows: int = 0  # how far ahead a row is fetched into the L2 cache
    flat_block: int = 0  # if a row's threads need not meet, blocks are runs of so many, wherever rows begin

    @property
    def block(self) -> tuple[int, int]:
        return (self.flat_block, 1) if self.flat_block else (self.threads, self.rows_per_block)

    def blocks(self, rows: int) -> int:
        return -(-rows * self.threads // math.prod(self.block))


class Demands(NamedTuple):
    """What the choice of a shape goes by. Bytes are for one row."""

    width: int  # of the widest step
    vector: int  # the most columns that a thread can move at a time
    paired_vector: int  # the same, if columns with stride 2 are to fill no more than one access with their neighbours
    loaded_bytes: int  # but for weights
    loads: int
    held_bytes: int  # the most that one stage puts into registers beyond the loads
    operations: frozenset[str]

    @property
    def finds_moments(self) -> bool:
        return bool(self.operations & MOMENTS)

    @property
    def sums_columns(self) -> bool:
        return "column_sum" in self.operations


@cache
def demands_of(program: Program) -> Demands:
    steps, slots = program.steps, program.slots
    loads = [index for index, step in enumerate(steps) if step.columns and step.width > 1]
    streamed = [index for index in loads if not is_shared(program, index)]
    moved = [columns for index in streamed if (columns := steps[index].columns)]
    moved += [columns for index, columns in program.stores if steps[index].operation != "column_sum"]
    moved = [columns for columns in moved if columns.count > 1]

    widths = [step.width for step in steps if step.width > 1] + [columns.count for columns in moved]
    widths += [steps[steps[index].inputs[0]].width for index in program.statistics]
    common = math.gcd(8, *widths) if widths else 1
    sizes = [(slots[columns.slot].dtype.itemsize, 2 if columns.stride == 2 else 1) for columns in moved]
    stages = stages_of(program, resident=True, holds_shared=False)
    return Demands(
        width=max(widths, default=1),
        vector=math.gcd(common, *(16 // size for size, _ in sizes)),
        paired_vector=math.gcd(common, *(16 // (size * stride) for size, stride in sizes)),
        loaded_bytes=row_bytes(program, streamed),
        loads=len(streamed),
        held_bytes=max(row_bytes(program, set(stage.held) - set(loads)) for stage in stages),
        operations=frozenset(step.operation for step in steps),
    )


def flat_shape(demands: Demands, few: bool) -> LaunchShape:
    """For programs without statistics."""
    vector = demands.paired_vector
    # SiLU of 32 x 14336 takes 1.4 µs against 1.8 with 8 columns, and rotary at width 80 reaches 100% against 81%.
    if vector == 8 and (few or (demands.width <= 64 and demands.loads <= 8)):
        vector = 4
    threads = demands.width // vector
    # With half as many bytes in flight, SiLU falls from 103% to 85%. With under 8 threads to a row, rotary to 67%.
    while not few and threads % 2 == 0 and threads >= 16 and demands.width < 16 * threads:
        if demands.loaded_bytes >= FLAT_BYTES * threads:
            break
        threads //= 2
    # An H200 cannot start smaller blocks of short vectors fast enough: 100% against 84%.
    block = 128 if few or vector == 8 else 256
    return LaunchShape(vector, threads, early_weights=True, least_blocks=0, flat_block=block)


def with_tables_cached(job: Job) -> Job:
    """Where many operands are broadcast along one level, that level varies fastest, so that a block shares their rows.

    The gradient of a rotary embedding with six tables then reaches 94% against 76%. With two it would lose 5%.
    """
    if len(job.levels) == 1 or len(job.operands) <= MANY_TABLES + 1:
        return job
    strides = [operand.row_strides for operand in job.operands if any(operand.row_strides)]
    tables = [sum(each[level] == 0 for each in strides) for level in range(len(job.levels))]
    reordered = itemgetter(*sorted(range(len(tables)), key=lambda level: tables[level] >= MANY_TABLES))
    operands = tuple(operand._replace(row_strides=reordered(operand.row_strides)) for operand in job.operands)
    return Job(reordered(job.levels), operands, job.constants)


def row_shape(demands: Demands, order: Order, few: bool, aligned: bool, levels: int, may_hold: bool) -> LaunchShape:
    vector = min(demands.vector, order.round_width)
    if vector < order.lane_vector:  # ragged rows: one thread for each of eager's lanes
        if demands.finds_moments:
            raise Declined("a piece of a row that torch normalises in quads is not whole quads")
        return LaunchShape(1, order.lanes * order.groups, resident=False)
    few = few and not demands.sums_columns
    vector, threads = (_for_latency if few else _for_bandwidth)(demands, order, vector)

    steps = -(-demands.width // (threads * vector))
    registers = _registers(demands, threads, steps * vector) + 8 * (levels > 1 and not demands.sums_columns)
    if not may_hold or steps > 32 or registers > min(192, REGISTERS // threads):
        threads = order.round_width // vector
        return LaunchShape(vector, threads, max(1, WARP // threads), resident=False)
    if few:
        return LaunchShape(vector, threads, max(1, WARP // threads), early_weights=steps <= 8)
    rows_per_block = 4 * WARP // threads if threads <= WARP else 1
    block = threads * rows_per_block
    least_blocks = min(REGISTERS // registers, MAX_THREADS) // block if aligned else 1
    if demands.loads > 4 and threads <= WARP:  # pieces of a head, counted twice: 99% against 88% on an H200
        least_blocks = 0
    # Few such rows fit on a multiprocessor, so memory would idle while they are worked on: 94% against 92% at 16384.
    long_chains = demands.finds_moments and demands.width >= 8192 and demands.loads == 1
    prefetch_rows = PREFETCHED_BYTES // demands.loaded_bytes if long_chains and levels == 1 else 0
    return LaunchShape(vector, threads, rows_per_block, least_blocks=least_blocks, prefetch_rows=prefetch_rows)


def _most_threads(demands: Demands, order: Order, vector: int) -> int:
    """Only terms that go through shared memory can be loaded by more threads than eager has lanes."""
    stages = not demands.finds_moments and demands.width <= WIDEST_STAGED
    return 512 if stages else order.round_width // vector


def _for_latency(demands: Demands, order: Order, vector: int) -> tuple[int, int]:
    if demands.finds_moments:  # one warp saves a barrier: 0.9 µs against 1.7 at width 128
        return order.lane_vector, WARP if demands.width <= 512 else order.lanes * order.groups
    if order.lane_vector == 4 and demands.width > 4 * order.round_width:  # 32 x 4096: 1.4 µs against 1.6 with 8 columns
        return 4, min(ceil_power_of_two(demands.width // 8), _most_threads(demands, order, 4))
    return vector, order.round_width // vector


def _for_bandwidth(demands: Demands, order: Order, vector: int) -> tuple[int, int]:
    width = demands.width
    if order.lane_vector == 1 and not demands.finds_moments:
        return vector, order.round_width // vector
    if order.lane_vector == 1:
        return 1, min(max(ceil_power_of_two(width) // 8, WARP), 512)
    if width <= 64 and vector == 8:  # 95% of copy bandwidth against 80% with 8 threads
        return 8, 4

    if demands.sums_columns:  # its grid is small, so each row gets many threads: 84% against 80% at width 128
        threads = min(floor_power_of_two(width // 8), _most_threads(demands, order, 4))
        return vector if threads < WARP else 4, threads

    # Columns for each thread. With half as many, RMSNorm at width 1152 falls from 100% to 90%.
    share = 40
    if demands.finds_moments:
        share = 48  # fewer threads, fewer shuffles in the merge tree
    elif demands.loads > 2:
        share = 16  # a norm and rotary at width 256: 102% against 96%
    elif "largest_magnitude" in demands.operations and width <= 4096 and demands.loads == 1:
        share = max(share, width // WARP)  # one warp needs no barriers: 93% against 90%
    threads = min(max(ceil_power_of_two(-(-width // share)), 8), _most_threads(demands, order, 4))
    # Four columns at a time keep a warp's loads and its shared-memory stores on distinct banks.
    return vector if demands.finds_moments and threads == WARP else 4, threads


def _registers(demands: Demands, threads: int, columns: int) -> int:
    """Enough not to spill. Uncapped, the compiler takes twice that, and RMSNorm at 4096 falls from 99% to 92%."""
    held = columns * demands.loaded_bytes // (4 * demands.width) + columns * demands.sums_columns
    if demands.held_bytes >= 4 * demands.width:  # the row is held in float32
        held = max(held, columns * demands.held_bytes // (4 * demands.width) + 8)
    registers = (held + 32) // 8 * 8
    if demands.sums_columns and held <= 24:  # all places then run at once: 82% against 66% at width 1152
        return 64
    # A gradient's sum is of products of two rows, and both are still needed after it.
    return max(registers, 80 if "sum" in demands.operations else 56 if threads > WARP else 0)
