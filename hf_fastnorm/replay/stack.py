"""What a model's repeated layers share: their players, their GPU memory, and a budget for recording."""

from __future__ import annotations

import threading
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from .cuda.pool import Pool
from .player import Player

MOST_SHAPES = 16
MOST_PLAYERS = 8  # for one shape: kinds of layer, with and without a mask, an adapter on and off

# Recording must pay for itself. All is counted in calls of one layer by its own code.
WATCH_COST, GRAPH_COST = 60, 5
ALLOWANCE = 2000  # to start with
EARNED_BY_REPLAY, EARNED_OTHERWISE = 0.5, 0.02


class Shape:
    """What is known of calls with hidden states of one shape."""

    def __init__(self) -> None:
        self.players: list[Player] = []  # the newest first
        self.refusals: dict[Any, tuple[str, int]] = {}  # by kind of layer: why, and how often that may still be told
        self.scouts: dict[Any, int | None] = {}  # by kind: the `id` of the layer that records first, until it has


class Verdict(NamedTuple):
    size: torch.Size | None = None
    seen: int = 0  # times in all
    is_often: bool = False


class Stack:
    def __init__(self, always: bool, numbering: Collection[str]) -> None:
        self.always, self.numbering = always, frozenset(numbering)
        self.shapes: dict[torch.Size, Shape] = {}  # the latest last
        self.verdict = Verdict()  # on the latest shape that a layer has counted
        self.credit: float = ALLOWANCE
        self.lock = threading.Lock()  # for recording
        self.pool = Pool()

    def shape(self, size: torch.Size) -> Shape:
        self.shapes[size] = found = self.shapes.pop(size, None) or Shape()
        if len(self.shapes) > MOST_SHAPES:
            del self.shapes[next(iter(self.shapes))]
        return found

    def pay(self, cost: float) -> None:
        self.credit = min(self.credit, 4 * ALLOWANCE) - cost
