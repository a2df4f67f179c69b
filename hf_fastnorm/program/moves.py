"""Moves: operators that only put elements in other places. They leave no step in a program.

To learn where an element comes from, the operator itself is run on the elements' numbers, so none needs a rule.
"""

from __future__ import annotations

import itertools
from functools import lru_cache

import numpy as np
import torch

from .aten_calls import AtenCall, AtenTensor, flattened, replaced
from .program import FLOAT_DTYPES

# These keep the elements' order.
RESHAPES = frozenset({"view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "clone"})
# These take a part of the dimension `dim`.
PICKS = frozenset({"slice", "select", "split", "split_with_sizes", "unbind"})
MOVES = RESHAPES | PICKS | {"expand", "transpose", "permute", "t", "cat", "stack", "repeat", "roll"}
MOVES |= {"slice_backward", "select_backward"}  # which pad with zeros

ZERO = -1  # the source of such padding


def is_move(call: AtenCall) -> bool:
    if call.name not in MOVES:
        return False
    dtypes = {each.probe.dtype for each in (*call.inputs, call.result)}
    return len(dtypes) == 1 or (call.name in ("cat", "stack") and dtypes <= {*FLOAT_DTYPES})  # which widen their parts


def is_view(call: AtenCall) -> bool:
    """Whether the move costs eager PyTorch nothing."""
    return is_move(call) and call.result.memory == call.inputs[0].memory


def sources(value: AtenTensor, elements: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For these elements of a move's result: which input each comes from, or ZERO, and which element of that."""
    call = value.call
    assert call is not None
    if call.name in RESHAPES:
        return np.zeros((), np.int64), elements
    starts, table = _table(call)
    found = table[call.results.index(value)][elements]
    if len(starts) == 1 and not call.name.endswith("_backward"):
        return np.zeros((), np.int64), found - 1
    which = np.searchsorted(starts, found, side="right") - 1
    return which, found - starts[which]


@lru_cache(maxsize=16)  # each piece of a result asks again
def _table(call: AtenCall) -> tuple[np.ndarray, list[np.ndarray]]:
    """The inputs' elements are numbered from 1, one input after another."""
    starts = [*itertools.accumulate((each.probe.numel() for each in call.inputs[:-1]), initial=1)]
    remaining = iter(starts)

    def numbered(value: AtenTensor) -> torch.Tensor:
        start = next(remaining)
        return torch.arange(start, start + value.probe.numel(), device="cpu").view(value.probe.shape)

    positional, keywords = call.split(replaced(call.arguments, AtenTensor, numbered))
    moved = call.operator(*positional, **keywords)
    return np.array(starts), [each.reshape(-1).numpy() for each in flattened([moved])]


def forget_tables() -> None:
    _table.cache_clear()


def broadcast(value: AtenTensor, shape: torch.Size, elements: np.ndarray) -> np.ndarray:
    """The elements of an input that an elementwise operator reads for these elements of its result."""
    if value.probe.numel() == shape.numel():
        return elements
    return np.broadcast_to(np.arange(value.probe.numel()).reshape(value.probe.shape), shape).reshape(-1)[elements]
