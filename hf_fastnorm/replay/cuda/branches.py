"""Products of one input, such as queries, keys and values, as parallel branches of a graph.

They are the same kernels. Each alone is too small to keep the GPU's memory busy.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from ... import _compat
from ...scope import Scope, scoped
from ...trace.ir import Kind, Node, Value
from ...trace.operators import call_without_warning
from .graph import current_stream

# While we capture on the key's stream: that stream, and those of the other branches.
streams_of_capture: dict[int, Sequence[torch.cuda.Stream]] = {}


def with_branches(nodes: Sequence[Node], weights: Collection[Value]) -> list[Node]:
    """Gathers such products where the first of them stands."""
    groups: list[list[Node]] = []
    latest: dict[Value, list[Node]] = {}  # by input, since the last write
    for node in nodes:
        is_product = node.function is _compat.linear and len(node.args) == 3
        if is_product and all(each is None or each in weights for each in node.args[1:]):
            if group := latest.get(node.args[0]):
                group.append(node)
                continue
            latest[node.args[0]] = group = [node]
        else:
            group = [node]
        groups.append(group)
        if node.writes:
            latest.clear()
    return [group[0] if len(group) == 1 else _gathered(group) for group in groups]


def _gathered(products: Sequence[Node]) -> Node:
    args = products[0].args[0], *(node.args[1:] for node in products)
    inputs, results = [value for node in products for value in node.inputs], [node.results[0] for node in products]
    return Node(products_of, args, {}, inputs, tuple(results), Kind.KERNEL)


def products_of(input: Tensor, *parameters: tuple[Tensor, Tensor | None]) -> list[Tensor]:
    streams = streams_of_capture.get(current_stream(input.device)) if streams_of_capture else None
    if streams is None:
        return [call_without_warning(_compat.linear, (input, *each), {}) for each in parameters]
    main, *others = streams[: len(parameters)]
    for other in others:
        other.wait_stream(main)
    results = []
    for each, stream in zip(parameters, cycle(streams)):
        with on_stream(stream):
            results.append(_compat.linear(input, *each))
    for other in others:
        main.wait_stream(other)
    return results


@scoped
def on_stream(scope: Scope, stream: torch.cuda.Stream) -> None:
    switch = partial(_compat.cuda_set_stream, stream.stream_id, stream.device_index, stream.device_type)
    scope.change(switch, partial(_compat.cuda_set_stream, *_compat.cuda_get_stream(stream.device_index)))
