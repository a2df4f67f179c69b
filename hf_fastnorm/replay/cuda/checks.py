"""Moves the checks of a mask's values, such as `mask.all()`, to the start of a trace. No graph then ends at them."""

from __future__ import annotations

from ...trace.ir import Kind, Node, Trace, Value, check

# Whatever they are given, these cannot fail on the GPU. So they may run ahead of the checks that stood before them.
_HARMLESS = {"to", "bool", "sum", "all", "any", "eq", "ne", "__eq__", "__ne__", "__bool__", "numel", "size"}


def with_early_checks(trace: Trace) -> Trace:
    sources: dict[Value, set[int]] = {value: set() for value in trace.inputs}  # the places of the nodes behind each
    early: set[int] = set()
    for place, node in enumerate(trace.nodes):
        if node.writes:
            break
        if not all(value in sources for value in node.inputs):
            continue
        behind = {place}.union(*(sources[value] for value in node.inputs))
        if getattr(node.function, "__name__", None) in _HARMLESS:
            sources.update(dict.fromkeys(node.results, behind))
        elif node.function is check and any(trace.nodes[each].kind is Kind.HOST for each in behind):
            early |= behind
    first = [_between_graphs(trace.nodes[place]) for place in sorted(early)]
    return Trace(trace.inputs, first + [node for at, node in enumerate(trace.nodes) if at not in early], trace.result)


def _between_graphs(node: Node) -> Node:
    """So few kernels would not pay for a capture."""
    return node._replace(kind=Kind.HOST) if node.kind is Kind.KERNEL else node
