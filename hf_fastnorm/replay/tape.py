"""A player bound to one layer: its own guards, its own graphs, and those that it shares with its neighbours."""

from __future__ import annotations

from typing import Protocol
from weakref import WeakKeyDictionary, ref

from ..runtime.operands import modes
from .counting import Counters
from .cuda.segments import GraphedSegment
from .entrance import Entrance
from .listed import Listed, joined
from .player import Player
from .script import HIDDEN, Segment


class Prepare(Protocol):
    """Gives what plays a segment on the layer's device. `wait` calls pass before it captures a graph."""

    def __call__(self, listed: Listed, counters: Counters, wait: int) -> Segment: ...


class Tape:
    def __init__(self, player: Player, counters: Counters, prepare: Prepare) -> None:
        self.player, self.modes, self.entrance = player, modes(), Entrance()
        self._counters, self._prepare = counters, prepare
        # A tape's first call is never joined. A graph captured in it might not be needed again.
        self.segments = [prepare(each, counters, wait=1) for each in player.listed]
        self.play = player.bind(self.segments)
        self._joined: WeakKeyDictionary[Tape, Segment] = WeakKeyDictionary()  # by the tape of the layer before
        self._shared: list[ref[Segment]] = []  # with either neighbour. Replaced whole, as other threads read it.

    def joined_to(self, previous: Tape) -> Segment | None:
        """The last segment of the layer before with this one's first. None if they are better apart."""
        if not self.player.joins_previous:
            return None
        segment = self._joined.get(previous) or self._join(previous)
        return None if type(segment) is GraphedSegment and segment.is_declined else segment

    def graphed_segments(self) -> list[GraphedSegment]:
        segments = dict.fromkeys([*self.segments, *(each() for each in self._shared)])
        return [each for each in segments if type(each) is GraphedSegment]

    def _join(self, previous: Tape) -> Segment:
        place = self.player.script.stretches[0].inputs.index(HIDDEN)
        both = joined(previous.player.listed[-1], self.player.listed[0], place)
        theirs, ours = previous._counters, self._counters
        segment = self._joined[previous] = self._prepare(both, lambda: theirs() + ours(), wait=0)
        for tape, replaced in ((previous, previous.segments[-1]), (self, self.segments[0])):
            tape._shared = [ref(segment), *(each for each in tape._shared if each() is not None)]
            if type(replaced) is GraphedSegment:
                replaced.objection = None  # the report would go on giving it
        return segment
