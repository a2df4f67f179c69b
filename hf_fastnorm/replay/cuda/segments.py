"""Cuts a trace into segments, each a longest run of nodes that one CUDA graph can hold."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...debug import debug
from ...trace.ir import Kind, Node, Trace, Value, inputs_of, values_in
from ..counting import Counts
from ..policy import MAX_TRACES
from .cache import Segment, layout


class Segmented:
    """Plays a trace on a GPU. If a cache `grows` in it, its first plays show which nodes change from step to step.

    That only decides where to cut. A graph is keyed by all its inputs' sizes, so it is right wherever the cuts are.
    """

    def __init__(self, trace: Trace, device: torch.device, weights: set[Value], grows: bool, counts: Counts) -> None:
        self._trace, self._device, self._weights, self._counts = trace, device, weights, counts
        self.segments: list[Segment] = []
        self._seen: list[tuple[Any, ...]] = []  # for each play so far, the layouts of all values
        if not grows:
            self._play = self._cut(set())
            return
        self._watched, watching = _with_layouts(trace, weights)
        self._watching, self._play = watching.function, self._watch

    def __call__(self, *inputs: Any) -> Any:
        return self._play(*inputs)

    def _watch(self, *inputs: Any) -> Any:
        result, layouts = self._watching(*inputs)
        kernels = [node for node in self._trace.nodes if node.kind is Kind.KERNEL]
        for earlier in self._seen:
            growing = {value for value, old, new in zip(self._watched, earlier, layouts, strict=True) if old != new}
            # If most of it has changed, then so has the batch or the number of new tokens.
            if growing and 2 * sum(_touches(node, growing) for node in kernels) < len(kernels):
                self._play = self._cut(growing)
                return result
        self._seen.append(layouts)
        if len(self._seen) > MAX_TRACES:  # the caller crops it again, as after each guess at what follows a prompt
            self._play = self._cut(set())
        return result

    def _cut(self, growing: set[Value]) -> Any:
        trace, segments, nodes = self._trace, [], []
        needed = {*values_in(trace.result)}
        for run in reversed([*_runs(trace.nodes, growing)]):
            if sum(node.kind is Kind.KERNEL for node in run) >= 2:  # a launch costs the host as much as one kernel
                outputs = [value for node in run for value in node.results if value in needed]
                segment = Segment(run, inputs_of(run), outputs, self._weights, self._device, self._counts)
                inputs, results = segment.trace.inputs, segment.trace.result
                segments.append(segment)
                run = [Node(segment, tuple(inputs), {}, inputs, results or None, Kind.KERNEL)]
            needed.update(value for node in run for value in node.inputs)
            nodes += reversed(run)
        self._seen, self.segments, cut = [], segments, Trace(trace.inputs, nodes[::-1], trace.result)
        debug(f"cut a trace into {len(segments)} segments", cut)
        return cut.function


def _touches(node: Node, values: Collection[Value]) -> bool:
    return any(value in values for value in (*node.inputs, *node.results))


def _runs(nodes: Sequence[Node], growing: set[Value]) -> Iterator[list[Node]]:
    """All the nodes, in order. One that stays between graphs is a run by itself."""
    run: list[Node] = []
    made: set[Value] = set()
    for node in nodes:
        # A graph works on copies of its inputs, so a write to one of those would be lost.
        writes_to_input = any((value.base or value) not in made for value in node.writes)
        if node.kind is Kind.HOST or writes_to_input or _touches(node, growing):
            yield from (run, [node])
            run, made = [], set()
        else:
            run.append(node)
            made.update(node.results)
    yield run


def _with_layouts(trace: Trace, weights: set[Value]) -> tuple[list[Value], Trace]:
    """A trace that also gives each number and each tensor's layout, and the values that those belong to."""
    nodes: list[Node] = []
    watched: dict[Value, Value] = {}

    def watch(value: Value) -> None:
        watched[value] = Value()
        nodes.append(Node(_layout_or_number, (value,), {}, (value,), watched[value], Kind.SIZE))

    for value in trace.inputs:
        if value not in weights:
            watch(value)
    for node in trace.nodes:
        nodes.append(node)
        for value in node.results:
            watch(value)
    return [*watched], Trace(trace.inputs, nodes, (trace.result, tuple(watched.values())))


def _layout_or_number(value: Any) -> Any:
    return layout(value) if isinstance(value, Tensor) else value if isinstance(value, int | float) else None
