"""Cuts a trace into segments, each a longest run of nodes that one CUDA graph can hold."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...debug import debug
from ...trace.ir import Kind, Node, Trace, Value, inputs_of, values_in
from ..attention.calls import CachedAttention
from ..attention.rewriting import with_attention_in_buckets, with_cached_attention
from ..counting import Counts
from ..policy import MAX_TRACES, MIN_LAYERS_FOR_TWO_GRAPHS
from .branches import with_branches
from .cache import Segment, layout
from .checks import with_early_checks
from .decoding import BY_ADDRESS, DecodingStep


class Segmented:
    """Plays a trace on a GPU. If a cache `grows` in it, its first plays show which nodes change from step to step.

    That only decides where to cut. A graph is keyed by all its inputs' sizes, so it is right wherever the cuts are.
    """

    def __init__(self, trace: Trace, device: torch.device, weights: set[Value], grows: bool, counts: Counts) -> None:
        self._trace = with_attention_in_buckets(with_early_checks(trace))
        self._cutter = _Cutter(device, weights, counts)
        self.segments = self._cutter.segments
        self._seen: list[tuple[Any, ...]] = []  # for each play so far, the layouts of all values
        self._step, kept = with_cached_attention(self._trace), {*values_in(trace.result)}
        if not grows and not any(node.results[1] in kept for node in filter(_is_attention, self._step.nodes)):
            self._play = self._cutter.cut(self._trace)
            return
        self._watched, watching = _with_layouts(self._step, weights)
        self._watching, self._play = watching.function, self._watch

    def __call__(self, *inputs: Any) -> Any:
        return self._play(*inputs)

    def _watch(self, *inputs: Any) -> Any:
        result, layouts = self._watching(*inputs)
        kernels = [node for node in self._step.nodes if node.kind is Kind.KERNEL]
        for earlier in self._seen:
            growing = {value for value, old, new in zip(self._watched, earlier, layouts, strict=True) if old != new}
            # If most of it has changed, then so has the batch or the number of new tokens.
            if growing and 2 * sum(_touches(node, growing) for node in kernels) < len(kernels):
                self._seen, self._play = [], self._cutter.cut(self._step, growing)
                return result
        self._seen.append(layouts)
        if len(self._seen) > MAX_TRACES:  # the caller crops it again, as after each guess at what follows a prompt
            self._seen, self._play = [], self._cutter.cut(self._trace)
        return result


class _Cutter:
    def __init__(self, device: torch.device, weights: set[Value], counts: Counts) -> None:
        self._device, self._weights, self._counts = device, weights, counts
        self.segments: list[Segment] = []

    def cut(self, trace: Trace, growing: Collection[Value] = (), attention_inside: bool = True) -> Callable[..., Any]:
        """Gives a function that plays it."""
        nodes, needed = [], {*values_in(trace.result)}
        runs = [part for run in _runs(trace.nodes, growing, attention_inside) for part in _with_a_head_start(run)]
        for run in reversed(runs):
            # A launch costs the host as much as one kernel. A graph finds its GPU by its inputs.
            if sum(node.kind is Kind.KERNEL for node in run) >= 2 and any(
                each.shape is not None for each in inputs_of(run)
            ):
                run = [self._one_node(run, [value for node in run for value in node.results if value in needed])]
            needed.update(value for node in run for value in node.inputs)
            nodes += reversed(run)
        cut = Trace(trace.inputs, nodes[::-1], trace.result)
        debug("cut a trace into segments", cut)
        return cut.function

    def _one_node(self, run: list[Node], outputs: list[Value]) -> Node:
        if any(map(_is_attention, run)):
            step = DecodingStep(run, outputs, self._segment, partial(self.cut, attention_inside=False))
            return Node(step, step.arguments, {}, [*values_in(step.arguments)], step.results, Kind.KERNEL)
        segment = self._segment(run, inputs_of(run), outputs)
        inputs = segment.trace.inputs
        return Node(segment, tuple(inputs), {}, inputs, segment.trace.result or None, Kind.KERNEL)

    def _segment(self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Segment:
        nodes = with_branches(nodes, self._weights)
        self.segments.append(segment := Segment(nodes, inputs, outputs, self._weights, self._device, self._counts))
        return segment


def _is_attention(node: Node) -> bool:
    return isinstance(node.function, CachedAttention)


def _touches(node: Node, values: Collection[Value]) -> bool:
    """A graph need not know the length of a cache that it attends to."""
    if _is_attention(node):
        return any(value in values for value in (*node.args[: BY_ADDRESS.start], node.results[0]))
    return any(value in values for value in (*node.inputs, *node.results))


def _runs(nodes: Sequence[Node], growing: Collection[Value], attention_inside: bool) -> Iterator[list[Node]]:
    """All the nodes. One that stays between graphs is a run by itself.

    If it only concerns sizes or views, it does not end a run, but goes before or after it. A check never goes after.
    """
    attentions = [*filter(_is_attention, nodes)]
    growing = {*growing, *(each for node in attentions for each in (*node.args[BY_ADDRESS], *node.results[1:]))}
    run, after = list[Node](), list[Node]()
    made, made_before, made_after = set[Value](), set[Value](), set[Value]()
    for node in nodes:
        # A graph works on copies of its inputs, so a write to one of those would be lost.
        writes_to_input = any((value.base or value) not in made for value in node.writes)
        stays_out = node.kind is Kind.HOST or writes_to_input or _touches(node, growing)
        stays_out |= _is_attention(node) and not attention_inside
        waits, may_move = (
            not made_after.isdisjoint(node.inputs),
            node.kind in (Kind.SIZE, Kind.VIEW) and not node.writes,
        )
        follows_others = node.kind is Kind.SIZE and node.inputs and made_before.issuperset(node.inputs)
        if may_move and (stays_out or follows_others) and not waits and made.isdisjoint(node.inputs):
            made_before.update(node.results)
            yield [node]
            continue
        if may_move and (stays_out or waits) and node.result is not None:
            after.append(node)
            made_after.update(node.results)
            continue
        if stays_out or waits or (node.writes and after):
            yield from (run, *([each] for each in after))
            run, after, made, made_after = [], [], set(), set()
        if stays_out or (node.writes and not made):
            yield [node]
        else:
            run.append(node)
            made.update(node.results)
            made_after.update(node.results[1:] if _is_attention(node) else ())
    yield from (run, *([each] for each in after))


def _with_a_head_start(run: list[Node]) -> list[list[Node]]:
    """Cuts off a deep step's first quarter. The GPU works on that while the host allocates the other layers' cache."""
    ends = [place + 1 for place, node in enumerate(run) if _is_attention(node)]
    if len(ends) < MIN_LAYERS_FOR_TWO_GRAPHS:
        return [run]
    end = ends[len(ends) // 4 - 1]
    return [run] if any(node.writes for node in run[end:]) else [run[:end], run[end:]]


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
