"""A player bound to one layer: its own guards, its own graphs, and those that it shares with its neighbours."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakSet

from ..runtime.operands import modes
from .counting import Counters
from .cuda.segments import GraphedSegment
from .entrance import Entrance
from .listed import Listed, joined
from .player import Player
from .script import HIDDEN, Segment

# Gives what plays a segment on the layer's device. It also takes the counters of the segment's regions, and how many
# calls to let pass before it captures a graph.
Prepare = Callable[[Listed, Counters, int], Segment]


class Tape:
    def __init__(self, player: Player, counters: Counters, prepare: Prepare) -> None:
        self.player, self.modes, self.entrance = player, modes(), Entrance()
        self._counters, self._prepare = counters, prepare
        # From the second call on, the outer ones may be joined to the neighbours', and then need no graphs.
        self.segments = [prepare(each, counters, 1) for each in player.listed]
        self.play = player.bind(self.segments)
        self._joined: WeakKeyDictionary[Tape, Segment] = WeakKeyDictionary()  # by the tape of the layer before
        self._joined_by_others: WeakSet[Segment] = WeakSet()

    def joined_to(self, earlier: Tape) -> Segment:
        """The last segment of the layer before, and this one's first."""
        if (segment := self._joined.get(earlier)) is None:
            place = self.player.script.stretches[0].inputs.index(HIDDEN)
            theirs, ours = earlier._counters, self._counters
            both = joined(earlier.player.listed[-1], self.player.listed[0], place)
            segment = self._joined[earlier] = self._prepare(both, lambda: theirs() + ours(), 0)
            earlier._joined_by_others.add(segment)
            for replaced in (earlier.segments[-1], self.segments[0]):
                if type(replaced) is GraphedSegment:
                    replaced.objection = None
        return segment

    def graphed_segments(self) -> list[GraphedSegment]:
        segments = dict.fromkeys([*self.segments, *self._joined.values(), *self._joined_by_others])
        return [each for each in segments if type(each) is GraphedSegment]
