"""How eager PyTorch shares a row among GPU threads, which fixes the order of its sums (docs/numerics.md)."""

from __future__ import annotations

from typing import NamedTuple

from .errors import Declined
from .variant import Variant

WIDEST = 130_048  # beyond, eager spreads a row over several blocks
MANY_ROWS = 512  # from here the order no longer depends on the row count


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


def mean_order(rows: int, width: int) -> Order:
    lane_vector = 4 if width >= 128 else 1
    most_lanes = min(floor_power_of_two(width // lane_vector), 512)
    height = min(floor_power_of_two(rows), 512 // min(most_lanes, 32))
    lanes = min(most_lanes, 512 // height)
    splits = -(-width // lanes) >= min(16 * height, 256)
    return Order(lanes, height if splits else 1, lane_vector)


def order_of(variant: Variant, rows: int) -> Order:
    if variant.width > WIDEST:
        raise Declined(f"rows are wider than {WIDEST}")
    if variant.recipe.is_torch_operator:
        return Order(32, 4, 4) if variant.width % 4 == 0 else Order(32, 16, 1)
    return mean_order(rows if variant.exact else MANY_ROWS, variant.measured_width)
