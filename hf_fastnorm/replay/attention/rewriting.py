"""Passes over a trace that put the calls of calls.py in the place of attention, and of the `cat`s that feed it."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ... import _compat
from ..._compat import TensorBase
from ...trace.ir import Kind, Node, Trace, Value, check, values_in
from .calls import Attention, CachedAttention
from .kinds import AttentionOptions

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_ALL = slice(None)


def with_attention_in_buckets(trace: Trace) -> Trace:
    nodes, shared = [], cache(Attention)
    for node in trace.nodes:
        if node.function is _compat.attention and node.kind is Kind.KERNEL:
            named = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
            tensors = tuple(named.pop(name, None) for name in _PARAMETERS[:4])
            if (
                not named.pop("dropout_p", 0)
                and set(named) <= set(AttentionOptions._fields)
                and not [*values_in(named)]
            ):
                node = _call(shared(AttentionOptions(**named), tensors[1].shape[-2]), tensors, node.result, Kind.KERNEL)
        nodes.append(node)
    return Trace(trace.inputs, nodes, trace.result)


def with_cached_attention(trace: Trace) -> Trace:
    """Joins each `Attention` with the `cat`s that append to its keys and values, wherever that keeps the meaning."""
    uses = _Uses(trace)
    replacements: dict[int, Sequence[Node]] = {}  # by `id`
    for node in trace.nodes:
        if isinstance(node.function, Attention) and (found := _joined(uses, node)) and not found.keys() & replacements:
            replacements |= found
    nodes = [new for node in trace.nodes for new in replacements.get(id(node), (node,))]
    return Trace(trace.inputs, nodes, trace.result)


class _Uses:
    def __init__(self, trace: Trace) -> None:
        self.nodes, self.kept = trace.nodes, {*values_in(trace.result)}
        self.place = {id(node): place for place, node in enumerate(trace.nodes)}
        self.maker = {value: node for node in trace.nodes for value in node.results}
        self.users = defaultdict[Value, list[Node]](list)
        for node in trace.nodes:
            for value in dict.fromkeys(node.inputs):
                self.users[value].append(node)

    def made_by(self, value: Any, function: Any) -> Node | None:
        node = self.maker.get(value) if isinstance(value, Value) else None
        return node if node is not None and node.function is function else None

    def is_size(self, value: Any, tensor: Value, dim: int) -> bool:
        return (node := self.made_by(value, TensorBase.size)) is not None and node.args == (tensor, dim)


class _Feed(NamedTuple):
    """How attention's keys, or its values, come from a cache."""

    old: Value
    new: Value
    joined: Value
    repeats: int
    nodes: list[Node]  # the `cat`, and those that repeat its heads


def _joined(uses: _Uses, attention: Node) -> dict[int, Sequence[Node]] | None:
    """What to put in the place of each node that this changes."""
    query, *tensors, mask = attention.args
    keys, values = (_feed(uses, tensor) for tensor in tensors)
    if keys is None or values is None or keys.repeats != values.repeats or keys.joined is values.joined:
        return None
    changes: dict[int, Sequence[Node]] = {id(node): () for node in (*keys.nodes, *values.nodes)}
    for feed in (keys, values):
        for value in (node.results[0] for node in feed.nodes):
            for user in (each for each in uses.users[value] if id(each) not in changes and each is not attention):
                if sizes := _without_reading(uses, user, feed):
                    changes[id(user)] = sizes
                elif value is not feed.joined:
                    return None
            if value in uses.kept and value is not feed.joined:
                return None

    # What else needs the longer tensors, as a sliding window's slices do, now comes after attention.
    late, moved = {keys.joined, values.joined}, []
    start = min(uses.place[id(feed.nodes[0])] for feed in (keys, values))
    for node in uses.nodes[start : uses.place[id(attention)]]:
        is_late = id(node) not in changes and not late.isdisjoint(node.inputs)
        if node.writes or (is_late and node.kind not in (Kind.SIZE, Kind.VIEW)) or (is_late and node.result is None):
            return None
        if is_late:
            late.update(node.results)
            moved.append(node)
    arguments = query, keys.new, values.new, keys.old, values.old, mask
    if not late.isdisjoint(arguments):
        return None
    assert isinstance(attention.function, Attention)
    results = attention.result, keys.joined, values.joined, Value()
    call = _call(CachedAttention(attention.function, keys.repeats), arguments, results, Kind.KERNEL)
    return changes | {id(node): () for node in moved} | {id(attention): (call, *moved)}


def _feed(uses: _Uses, tensor: Value) -> _Feed | None:
    joined, repeats, nodes = _before_repeating(uses, tensor) or (tensor, 1, [])
    if (cat := uses.made_by(joined, torch.cat)) is None or cat.kind is not Kind.KERNEL:
        return None
    parts, *dim = *cat.args, *cat.kwargs.values()
    if dim not in ([2], [-2]) or len(parts) != 2 or any(len(part.shape) != 4 for part in parts):
        return None
    return _Feed(parts[0], parts[1], joined, repeats, [cat, *nodes])


def _before_repeating(uses: _Uses, tensor: Value) -> tuple[Value, int, list[Node]] | None:
    """Finds `x[:, :, None, :, :].expand(batch, heads, repeats, length, width).reshape(batch, heads * repeats, ...)`."""
    reshape = uses.made_by(tensor, TensorBase.reshape)
    expand = reshape and uses.made_by(reshape.args[0], TensorBase.expand)
    index = expand and uses.made_by(expand.args[0], TensorBase.__getitem__)
    if not (reshape and expand and index) or (len(reshape.args), len(expand.args)) != (5, 6):
        return None
    source, (_, batch, heads, repeats, length, width) = index.args[0], expand.args
    product = uses.made_by(reshape.args[2], operator.mul)
    if index.args[1] != (_ALL, _ALL, None, _ALL, _ALL) or type(repeats) is not int or product is None:
        return None
    are_its_sizes = all(uses.is_size(size, source, dim) for dim, size in enumerate((batch, heads, length, width)))
    is_merged = (reshape.args[1], product.args, *reshape.args[3:]) == (batch, (heads, repeats), length, width)
    return (source, repeats, [index, expand, reshape]) if are_its_sizes and is_merged else None


def _without_reading(uses: _Uses, node: Node, feed: _Feed) -> list[Node] | None:
    """Nodes that answer a question about the longer tensor's size from its parts."""
    if node.function is TensorBase.numel and node.args[0] is feed.joined and _only_rules_out_zero(uses, node):
        return [_call(TensorBase.numel, (feed.old,), node.result)]
    if node.function is not TensorBase.size or len(node.args[0].shape) != 4:
        return None
    if (dim := node.args[1]) == 2:
        old, new = (_call(TensorBase.size, (part, 2), Value()) for part in (feed.old, feed.new))
        return [old, new, _call(operator.add, (old.result, new.result), node.result)]
    return [_call(TensorBase.size, (feed.new, dim), node.result)] if dim != 1 or node.args[0] is feed.joined else None


def _only_rules_out_zero(uses: _Uses, numel: Node) -> bool:
    """Then asking the old part is the stricter check."""
    number = numel.results[0]
    if number in uses.kept or [(user.function, user.args) for user in uses.users[number]] != [
        (operator.eq, (number, 0))
    ]:
        return False
    answer = uses.users[number][0].results[0]
    return all(user.function is check and user.args[1] is False for user in uses.users[answer])


def _call(function: Any, args: tuple[Any, ...], result: Any, kind: Kind = Kind.SIZE) -> Node:
    return Node(function, args, {}, [*values_in(args)], result, kind)
