"""The part of a report that tells what is replayed."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import NamedTuple

from torch import nn

from ..replay.counting import Counts
from ..replay.cuda.cache import Segment
from ..replay.player import REPLAYED
from ..replay.replayer import NOT_REPLAYED, Replayer
from .attach import LEFT_OUT_OF_REPLAY
from .counts import patches_in
from .layers import repeated_layers

IN_PARTS = "replayed in parts: "
BETWEEN_GRAPHS = "attention runs between graphs, since "


class Layer(NamedTuple):
    name: str
    calls: Counter[str]  # by how they were served
    gaps: list[str]  # the modules in it that run their own Python, by their names within it
    graphs: int  # that hold a part of it
    without_graph: list[str]  # why a segment plays as a list of operations on a GPU
    left_out: str | None = None  # why it is never replayed
    unit: str | None = None  # the name of the module whose trace holds all of it

    @property
    def while_idle(self) -> str:
        return "" if self.left_out else "not called yet"

    @property
    def text(self) -> str:
        if self.left_out:
            return NOT_REPLAYED + self.left_out
        notes = ["replay" if self.unit in (None, self.name) else f"replay as a part of {self.unit or 'the model'}"]
        notes += [f"but for the Python of {', '.join(self.gaps)}"] if self.gaps else []
        notes += ["as CUDA graphs"] if self.graphs else []
        return ", ".join([*notes, *(f"partly without a CUDA graph: {reason}" for reason in self.without_graph)])


class Replays:
    """It holds no trace, so it can be read after the model has been freed."""

    def __init__(self, model: nn.Module) -> None:
        found = {name: patch.replayer for name, patch in patches_in(model).values() if patch.replayer is not None}
        self._counts: dict[str, Counts] = {name: replayer.counts for name, replayer in found.items()}
        self._replayers: dict[str, weakref.ref[Replayer]] = {name: weakref.ref(each) for name, each in found.items()}
        layers = {*repeated_layers(model)} or {model}
        self._left_out = {
            name: vars(module).get(LEFT_OUT_OF_REPLAY)
            for name, module in model.named_modules()
            if module in layers and (name in found or LEFT_OUT_OF_REPLAY in vars(module))
        }
        # The trace that holds a layer may belong to a module outside the one that is reported on.
        self._outer = [counts.unit for counts in self._counts.values() if counts.unit is not None]

    def settle(self) -> None:
        """Brings all counts up to date with what has been played."""
        for counts in {*self._counts.values(), *self._outer}:
            counts.settle()

    def layers(self) -> list[Layer]:
        return [
            Layer(name, Counter(), [], 0, [], reason) if reason else self._layer(name)
            for name, reason in self._left_out.items()
        ]

    def held_bytes(self) -> int:
        caches = {segment.cache for name in self._counts for segment in self._segments(name) if segment.entries}
        return sum(cache.pool.bytes for cache in caches)

    def _layer(self, name: str) -> Layer:
        counts = self._counts[name]
        parts = {part: each for part, each in self._counts.items() if part.startswith(f"{name}.".lstrip("."))}
        around = [outer for outer, each in self._counts.items() if each is counts.unit]
        segments = [segment for unit in {name, *around, *parts} for segment in self._segments(unit)]
        graphs = sum(len(segment.entries) for segment in segments)
        outside = [BETWEEN_GRAPHS + why for segment in segments if (why := segment.why_attention_is_outside)]
        objections = [*dict.fromkeys((*(segment.objection for segment in segments if segment.objection), *outside))]

        inner_gaps = [part.removeprefix(f"{name}.") for part, each in parts.items() if each.is_gap and part != name]
        calls, gaps = counts.calls.copy(), (inner_gaps or ["forward"]) if counts.is_gap else []
        if counts.refusal is not None:
            played = max((each.calls[REPLAYED] - counts.calls[REPLAYED] for each in parts.values()), default=0)
            moved = min(max(played, 0), calls[NOT_REPLAYED + counts.refusal])
            calls = (
                calls - Counter({NOT_REPLAYED + counts.refusal: moved}) + Counter({IN_PARTS + counts.refusal: moved})
            )
        return Layer(name, calls, gaps, graphs, objections, None, next(iter(around), None))

    def _segments(self, name: str) -> list[Segment]:
        players = replayer.players if (replayer := self._replayers[name]()) is not None else []
        return [segment for player in players if player.segmented for segment in player.segmented.segments]


def replayed_calls(layers: list[Layer]) -> int:
    labels = (REPLAYED, IN_PARTS)
    return sum(count for layer in layers for label, count in layer.calls.items() if label.startswith(labels))
