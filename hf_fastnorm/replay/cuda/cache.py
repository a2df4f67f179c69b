"""CUDA graphs as a cache over a trace: keyed by all that they bake in, and bounded by their memory."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ...debug import debug
from ...errors import Declined, NotNow
from ...trace.ir import Node, Trace, Value
from ..agreement import agree
from ..counting import Counts, Tally, uncounted
from ..fusing import counters_in
from ..policy import CALLS_FOR_A_CAPTURE
from .graph import Graph, current_stream
from .layouts import ALIGNMENT, span
from .pool import Pool

MAX_BYTES = 1 << 30  # for all graphs of the process: the memory that they work in, and the driver's for their nodes
GRAPH_BYTES, NODE_BYTES = 224 << 10, 8 << 10  # what the driver takes, on the host and the GPU together

_clock = count()


def layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.data_ptr() % ALIGNMENT


class _Entry:
    def __init__(self, graph: Graph, numbers: Sequence[Any], tally: Tally) -> None:
        self.graph, self.play, self.numbers, self.tally = graph, graph.play, numbers, tally
        self.last_used, self.launches = next(_clock), 0


class Segment:
    """Runs its nodes one by one, and as a graph from the second time that its inputs' sizes and numbers come."""

    __name__ = "segment"

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        weights: Collection[Value],
        device: torch.device,
        counts: Counts,
    ) -> None:
        copied = [value for value in inputs if value.shape is not None and value not in weights]
        numbers = [value for value in inputs if value.shape is None]
        self.copied, self.keyed = len(copied), len(copied) + len(numbers)
        self._tensor_outputs = sum(value.shape is not None for value in outputs)
        ordered = [*copied, *numbers, *(value for value in inputs if value in weights)]
        self.trace = Trace(ordered, nodes, tuple(sorted(outputs, key=lambda value: value.shape is None)))
        self._stream, self._counts, self._counters = partial(current_stream, device), counts, counters_in(nodes)
        self.entries: dict[Hashable, _Entry] = {}
        self._misses: Counter[Hashable] = Counter()
        self._calls = self._captures = 0
        self.objection: str | None = None  # why the latest try gave no graph
        self.why_attention_is_outside: str | None = None  # of a decoding step, at its latest call
        self.cache = GraphCache.shared()
        self.cache.segments.append(weakref.ref(self))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        key, self._calls = self.key(inputs[: self.keyed], self.copied), self._calls + 1
        if (entry := self.entries.get(key)) is not None:
            if (outputs := entry.play(*inputs)) is not None:
                entry.last_used = next(_clock)
                entry.launches += 1
                entry.tally.times += 1
                return (*outputs, *entry.numbers) if entry.numbers else outputs
            if not entry.graph.is_stale(inputs):
                return self.trace.function(*inputs)
            self.evict(key)
        outputs = self.trace.function(*inputs)
        if len(self._misses) > MAX_BYTES // GRAPH_BYTES:
            self._misses.clear()
        if self._misses[key] and self._captures >= CALLS_FOR_A_CAPTURE + self._calls // CALLS_FOR_A_CAPTURE:
            return outputs
        misses = self._misses[key] = self._misses[key] + 1
        if misses > 1 and misses.bit_count() == 1:  # where captures fail or do not last, each wait is twice the last
            self._captures += 1
            self._capture(key, inputs, outputs)
        return outputs

    def key(self, inputs: Sequence[Any], tensors: int) -> Hashable:
        """For some tensors and then numbers."""
        return self._stream(), *map(layout, inputs[:tensors]), *inputs[tensors:]

    def evict(self, key: Hashable) -> None:
        if (entry := self.entries.pop(key, None)) is not None:
            self._misses[key] = max(self._misses[key] - entry.launches, 0)

    def _capture(self, key: Hashable, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        function, tensors, cache = self.trace.function, self._tensor_outputs, self.cache
        try:
            if sum(map(span, (*inputs[: self.copied], *outputs[:tensors]))) > MAX_BYTES // 8:
                raise Declined("its inputs or results are too large to copy")
            with uncounted(self._counters) as increases:
                weights = range(self.keyed, len(inputs))
                graph = cache.pool.capture(lambda *given: function(*given)[:tensors], inputs, weights)
            if (played := graph.play(*inputs)) is None or not agree([*played], [*outputs[:tensors]]):
                with uncounted(self._counters):
                    function(*inputs)  # a decoding step's graph has written over the cache
                raise NotNow("its graph did not give the bits of its operations")
            self.entries[key] = _Entry(graph, outputs[tensors:], self._counts.tally(increases))
            self.objection = None
            debug(f"captured a graph of {graph.nodes} nodes for {key}")
            cache.trim()
        except (Declined, torch.OutOfMemoryError) as error:
            debug(f"no graph for {key}", error)
            self.objection = str(error) if isinstance(error, Declined) else "memory ran out during the capture"


class GraphCache:
    """All the graphs of the process work in one pool, which goes with the last trace that could use it."""

    _latest: Any = staticmethod(lambda: None)

    def __init__(self) -> None:
        self.pool = Pool()
        self.segments: list[weakref.ref[Segment]] = []

    @classmethod
    def shared(cls) -> GraphCache:
        cache: GraphCache = cls._latest() or cls()
        cls._latest = weakref.ref(cache)
        return cache

    def trim(self) -> None:
        """Drops the least recently used graphs until the rest is within the bound."""
        segments = [segment for reference in [*self.segments] if (segment := reference())]
        self.segments[:] = [reference for reference in self.segments if reference()]
        entries = [(entry, segment, key) for segment in segments for key, entry in [*segment.entries.items()]]
        room = MAX_BYTES - self.pool.bytes
        if room < MAX_BYTES // 4:  # a pool never shrinks, so start again with a new one
            self.pool, room = Pool(), 0
        for entry, segment, key in sorted(entries, key=lambda found: -found[0].last_used):
            if (room := room - GRAPH_BYTES - entry.graph.nodes * NODE_BYTES) < 0:
                segment.evict(key)
