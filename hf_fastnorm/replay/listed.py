"""A segment as the list of its operations, with what a CUDA graph of it must know."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .printing import segment_function
from .script import Segment, Stretch, Variable


class Listed(NamedTuple):
    run: Segment
    input_count: int
    moving: tuple[int, ...]  # the places among its inputs of the tensors that are new at each call
    weights: tuple[int, ...]  # and of those that stay where they are
    computing_steps: int
    changes_input: bool


def listed(stretch: Stretch, weights: frozenset[Variable]) -> Listed:
    tensors = [(at, each) for at, each in enumerate(stretch.inputs) if each in stretch.checked]
    return Listed(
        segment_function(stretch),
        len(stretch.inputs),
        tuple(at for at, each in tensors if each not in weights),
        tuple(at for at, each in tensors if each in weights),
        sum(step.computes for step in stretch.segment),
        any(step.changes_input for step in stretch.segment),
    )


def joined(last: Listed, first: Listed, place: int) -> Listed:
    """One layer's last segment, and the next one's first, which takes that result at `place` among its inputs.

    It takes the inputs of both but for that one, and gives the outputs of both.
    """
    count = last.input_count

    def run(*inputs: Any) -> Sequence[Any]:
        (hidden,), own = last.run(*inputs[:count]), inputs[count:]
        return hidden, *first.run(*own[:place], hidden, *own[place:])

    def moved(places: Sequence[int]) -> tuple[int, ...]:
        return tuple(count + at - (at > place) for at in places if at != place)

    return Listed(
        run,
        count + first.input_count - 1,
        last.moving + moved(first.moving),
        last.weights + moved(first.weights),
        last.computing_steps + first.computing_steps,
        last.changes_input or first.changes_input,
    )
