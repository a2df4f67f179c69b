"""A script: what a layer's call does, as stretches of torch's operations with gaps between them.

It holds no module and no tensor. Its guards fetch those at each call, so one script serves all like layers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..runtime.guard import Guard


@dataclass(frozen=True)
class Variable:
    name: str
    slot: int | None = None  # in the recorder, if a guard fetches it or a gap gives it


@dataclass(frozen=True)
class Method:
    """A function bound to an object."""

    function: Any
    owner: Any


class Step(NamedTuple):
    """A call. Its parts are constants, variables, or tuples, lists, dicts and methods made of those."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # a variable, several, or None
    computes: bool = True  # it is more than a view
    changes_input: bool = False  # it writes to a tensor from before the last gap


class Gap(NamedTuple):
    callee: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    context: dict[Any, Any]  # the context variables that the code around it has set
    name: str  # for the report


class Stretch(NamedTuple):
    """All from the start or a gap up to the next gap or the end."""

    start: Variable  # the result of the gap before it
    guard: Guard
    fleeting: tuple[int, ...]  # as `Guard.remembering` takes
    roots: tuple[Variable, ...]  # the guard's arguments. Those of the first guard are the layer's own.
    fetched: tuple[Variable, ...]  # what it gives
    checked: tuple[Variable, ...]  # the tensors whose dtypes, devices, shapes and strides are assumed
    segment: tuple[Step, ...]
    inputs: tuple[Variable, ...]  # of the segment
    outputs: tuple[Variable, ...]
    gap: Gap | None


class Script(NamedTuple):
    stretches: tuple[Stretch, ...]
    result: Any
    weights: frozenset[Variable]  # the tensors that the modules hold, which stay where they are from call to call


def variables_in(part: Any) -> Iterator[Variable]:
    if type(part) is Variable:
        yield part
    elif type(part) is Method:
        yield from variables_in((part.function, part.owner))
    elif type(part) in (tuple, list, dict):
        for each in part.values() if type(part) is dict else part:
            yield from variables_in(each)


def used_by(step: Step) -> Iterator[Variable]:
    return variables_in((step.function, step.args, step.kwargs))


Segment = Callable[..., Sequence[Any]]  # takes a stretch's inputs and gives its outputs
