"""How eager PyTorch shares a row among GPU threads, which fixes the order of its sums (docs/numerics.md)."""

from __future__ import annotations

import struct
from functools import cache
from typing import NamedTuple

from ...errors import Declined

WIDEST = 130_048  # beyond, eager spreads a row over several blocks
MANY_ROWS = 512  # from here the order no longer depends on the row count
MOMENTS = frozenset({"layer_mean", "layer_rstd", "rms_rstd"})  # found by torch's own norm kernels


class Order(NamedTuple):
    lanes: int  # in each group
    groups: int
    lane_vector: int  # neighbouring columns that a lane reads at a time

    @property
    def round_width(self) -> int:
        return self.lanes * self.groups * self.lane_vector


def floor_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def ceil_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


@cache
def mean_order(rows: int, width: int) -> Order:
    lane_vector = 4 if width >= 128 else 1
    most_lanes = min(floor_power_of_two(width // lane_vector), 512)
    height = min(floor_power_of_two(rows), 512 // min(most_lanes, 32))
    lanes = min(most_lanes, 512 // height)
    splits = -(-width // lanes) >= min(16 * height, 256)
    return Order(lanes, height if splits else 1, lane_vector)


def order_of(operation: str, width: int, rows: int, exact: bool) -> Order:
    """For a statistic of rows of this width."""
    if width > WIDEST:
        raise Declined(f"rows are wider than {WIDEST}")
    if operation in MOMENTS:
        return Order(32, 4, 4) if width % 4 == 0 else Order(32, 16, 1)
    return mean_order(min(floor_power_of_two(rows), MANY_ROWS) if exact else MANY_ROWS, width)


def mean_factor(rows: int, width: int, exact: bool) -> float:
    """What eager multiplies a row's sum by, in place of dividing by the width. It is yet to be rounded to float32."""
    results, terms = struct.unpack("2f", struct.pack("2f", rows, rows * width))
    return float(results / terms) if exact else 1 / width
