"""The part of a report that tells what is replayed."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import NamedTuple

from torch import nn

from ..replay.replayer import NOT_REPLAYED, REPLAYED, Replayer
from .attach import LEFT_OUT_OF_REPLAY
from .counts import patches_in


class Layer(NamedTuple):
    name: str
    calls: Counter[str]  # by how they were served
    gaps: list[str]
    graphs: int
    without_graph: list[str]  # why a segment plays as a list of operations on a GPU
    left_out: str | None = None  # why it is never replayed

    @property
    def while_idle(self) -> str:
        return "" if self.left_out else "not called without gradients yet"

    @property
    def text(self) -> str:
        if self.left_out:
            return NOT_REPLAYED + self.left_out
        notes = ["replay", *[f"gaps at {', '.join(self.gaps)}"] * bool(self.gaps)]
        notes += ["as CUDA graphs"] * bool(self.graphs)
        return ", ".join([*notes, *(f"partly without a graph: {reason}" for reason in self.without_graph)])


class Replays:
    """It holds no recording, so it can be read after the model has been freed."""

    def __init__(self, model: nn.Module) -> None:
        found = {name: patch.replayer for name, patch in patches_in(model).values() if patch.replayer is not None}
        self._found = {name: (weakref.ref(replayer), replayer.calls) for name, replayer in found.items()}
        reasons = ((name, vars(module).get(LEFT_OUT_OF_REPLAY)) for name, module in model.named_modules())
        self._left_out = [Layer(name, Counter(), [], 0, [], reason) for name, reason in reasons if reason]

    def _alive(self) -> list[Replayer]:
        return [replayer for reference, _ in self._found.values() if (replayer := reference()) is not None]

    def settle(self) -> None:
        """Brings the regions' counts up to date with what CUDA graphs have run."""
        for replayer in self._alive():
            replayer.settle()

    def layers(self) -> list[Layer]:
        layers = []
        for name, (reference, calls) in self._found.items():
            gaps, segments = (replayer.gaps(), replayer.graphed_segments()) if (replayer := reference()) else ([], [])
            reasons = dict.fromkeys(each.objection for each in segments if each.objection)
            layers.append(Layer(name, calls.copy(), gaps, sum(len(each.graphs) for each in segments), [*reasons]))
        return [*layers, *self._left_out]

    def held_bytes(self) -> int:
        stacks = {replayer.stack for replayer in self._alive()}
        return sum(stack.pool.bytes for stack in stacks)


def replayed_calls(layers: list[Layer]) -> int:
    return sum(layer.calls[REPLAYED] for layer in layers)
