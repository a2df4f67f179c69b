"""Plays a segment as a CUDA graph where it can, and otherwise as the list of its operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...backends.cuda import nvrtc
from ...errors import Declined, NotNow
from ..counting import Counters, Increases, count, uncounted
from ..player import Player
from ..recording import is_same
from ..script import Segment, Stretch, Variable
from ..stack import GRAPH_COST, Stack
from .graph import Graph, Play, current_stream

FEWEST_KERNELS = 2  # a graph costs the host about as much as one operation does
FIRST_WAIT, LONGEST_WAIT = 4, 256  # calls between two tries


def graphed(player: Player, stack: Stack, device: torch.device, counters: Counters) -> list[Segment]:
    return [
        GraphedSegment(segment, stretch, player.script.weights, stack, device, counters)
        if sum(step.computes for step in stretch.segment) >= FEWEST_KERNELS and not nvrtc.missing(device)
        else segment
        for segment, stretch in zip(player.segments, player.script.stretches, strict=True)
    ]


class GraphedSegment:
    def __init__(
        self,
        listed: Segment,
        stretch: Stretch,
        weights: frozenset[Variable],
        stack: Stack,
        device: torch.device,
        counters: Counters,
    ) -> None:
        self._listed, self._stack, self._device, self._counters = listed, stack, device, counters
        self._launches, self._increases = 0, Increases()  # since they were last counted, and what each one counts
        tensors = [(at, each) for at, each in enumerate(stretch.inputs) if each in stretch.checked]
        self._weights = [at for at, each in tensors if each in weights]
        self._changes_input = any(step.changes_input for step in stretch.segment)
        self.graphs: dict[int, Graph] = {}  # by stream
        self._plays: list[Play] = []
        self.objection: str | None = None  # why the latest try gave no graph
        self._wait = self._next_wait = 0

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        for play in self._plays:
            if (outputs := play(*inputs)) is not None:
                self._launches += 1
                return outputs
        outputs = self._listed(*inputs)
        if torch.cuda.is_current_stream_capturing():  # the user's own graph takes the operations one by one
            return outputs
        self._wait -= 1
        if self._wait < 0 and self._stack.lock.acquire(blocking=False):
            try:
                self._try_capture(inputs, outputs, current_stream(self._device))
            finally:
                self._stack.lock.release()
        return outputs

    def settle(self) -> None:
        """Adds the launches so far to the regions' counts."""
        launches, self._launches = self._launches, 0
        count(self._increases, launches)

    __del__ = settle

    def _try_capture(self, inputs: Sequence[Any], expected: Sequence[Any], stream: int) -> None:
        self._wait = self._next_wait = min(max(2 * self._next_wait, FIRST_WAIT), LONGEST_WAIT)
        self._keep({key: graph for key, graph in self.graphs.items() if not graph.is_stale(inputs)})
        if stream in self.graphs:  # an input is aligned otherwise
            return
        self.settle()
        try:
            if self._changes_input:
                raise Declined("it changes a tensor from before a gap")
            if self._stack.credit < 0:
                raise NotNow("its shapes or its weights' addresses change too often")
            with uncounted(self._counters) as increases:
                graph = self._stack.pool.capture(self._listed, inputs, self._weights)
            self._stack.pay(GRAPH_COST)
            if not is_same([*(graph.play(*inputs) or ())], [*expected]):
                raise Declined("its graph did not give the bits of its operations")
            self._keep({**self.graphs, stream: graph})
            self._increases, self.objection, self._wait = increases, None, 0
        except NotNow as reason:
            self.objection, self._next_wait = str(reason), min(self._next_wait, 4 * FIRST_WAIT)
        except (Declined, torch.OutOfMemoryError) as reason:
            self.objection = str(reason) if isinstance(reason, Declined) else "memory ran out during the capture"
            self._wait = 16 * LONGEST_WAIT

    def _keep(self, graphs: dict[int, Graph]) -> None:
        self.graphs, self._plays = graphs, [graph.play for graph in graphs.values()]
