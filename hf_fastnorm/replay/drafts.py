"""Completes a script: works out what flows between its stretches, and what their guards must fetch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .guards import StretchRecorder
from .script import Gap, Script, Step, Stretch, Variable, used_by, variables_in


@dataclass
class Draft:
    """A stretch that is being written."""

    steps: list[Step] = field(default_factory=list)
    checked: dict[Variable, None] = field(default_factory=dict)  # a set that keeps its order
    storages: set[int] = field(default_factory=set)  # that its steps made
    names: set[str] = field(default_factory=set)  # of its operations, and of the operators that they called
    gap: Gap | None = None


def slot_variable(slot: int) -> Variable:
    return Variable(f"read{slot}", slot)


def completed(drafts: list[Draft], result: Any, recorder: StretchRecorder) -> Script:
    needed, parts = {*variables_in(result)}, []
    for draft in reversed(drafts):
        needed.update(variables_in(draft.gap and tuple(draft.gap)))
        made = dict.fromkeys(each for step in draft.steps for each in variables_in(step.results))
        inputs = tuple({each: None for step in draft.steps for each in used_by(step) if each not in made})
        # What a step's code made on its way is gone, if `as_one_step` has replaced that code.
        earlier = {each for other in drafts if other is not draft for each in _results(other)}
        checked = tuple(each for each in draft.checked if each.slot is not None or each in earlier)
        parts.append((checked, tuple(draft.steps), inputs, tuple(each for each in made if each in needed), draft.gap))
        needed.update(inputs, checked)

    guards = recorder.guards(each.slot for each in needed if each.slot is not None)
    stretches = []
    for (guard, roots, fetched, fleeting, start), part in zip(guards, reversed(parts), strict=True):
        variables = tuple(map(slot_variable, roots)), tuple(map(slot_variable, fetched))
        stretches.append(Stretch(slot_variable(start), guard, fleeting, *variables, *part))
    tensors = (each for stretch in stretches for each in stretch.checked if each.slot is not None)
    weights = frozenset(each for each in tensors if each.slot not in recorder.from_outside)
    return Script(tuple(stretches), result, weights)


def _results(draft: Draft) -> list[Variable]:
    return [each for step in draft.steps for each in variables_in(step.results)]
