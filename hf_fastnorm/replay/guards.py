"""Writes a guard for each stretch of a script, since a gap may change what the code reads after it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..runtime.guard import Check, Guard, Read, Step
from ..runtime.watching.recorder import Recorder, Source

_COMPARE_SLOTS = (Check.IS_SLOT, Check.IS_NOT_SLOT)


class StretchGuard(NamedTuple):
    guard: Guard
    roots: tuple[int, ...]  # the recorder's slots of its arguments
    fetched: tuple[int, ...]  # and of what it gives
    fleeting: tuple[int, ...]  # its own slots of the arguments that differ from call to call
    start: int  # of the result of the gap before it


class StretchRecorder(Recorder):
    def __init__(self, argument_count: int, keywords: tuple[str, ...]) -> None:
        super().__init__(argument_count, keywords)
        self._starts = [0]  # the first slot of each stretch. In all but the first it holds the gap's result.
        self._filled_by: dict[int, Step] = {}
        self.from_outside = set(range(2, self._slot_count))  # slots that come of the arguments or of a gap's result
        self.from_layer = {1}

    def read(self, action: Read, source: Source | None, key: Any = None, name: str = "") -> Source:
        found = super().read(action, source, key, name)
        if found.slot not in self._filled_by:
            self._filled_by[found.slot] = self.steps[-1]
            for origin in (self.from_outside, self.from_layer):
                if source is not None and source.slot in origin:
                    origin.add(found.slot)
        return found

    def start_stretch(self, result: Any, name: str) -> Source:
        """From here on, all is read afresh."""
        self._results = {identity: found for identity, found in self._results.items() if identity[0] is Read.CONSTANT}
        self._starts.append(self._slot_count)
        self.from_outside.add(self._slot_count)
        self._slot_count += 1
        return Source(self._starts[-1], result, name)

    def is_from_gap(self, slot: int) -> bool:
        return slot in self.from_outside and slot >= self._starts[-1] > 0

    def include(self, guard: Guard, function: Source) -> None:
        """Takes over the steps of a guard that has no arguments."""
        sources = [function]
        for action, slot, key in guard.steps:
            if action is Read.CONSTANT:
                sources.append(self.constant(key))
            elif isinstance(action, Read):
                sources.append(self.read(action, sources[slot], key))
            else:
                self.require(action, sources[slot], key)

    def guards(self, wanted: Iterable[int]) -> list[StretchGuard]:
        """Between them they fetch the wanted slots, but for the gaps' results."""
        known = {
            step.slot: step.key for step in self.steps if step.action is Check.IS and step.slot not in self._starts
        }
        known |= {slot: step.key for slot, step in self._filled_by.items() if step.action is Read.CONSTANT}
        stretches: list[list[tuple[Step, int | None]]] = [[] for _ in self._starts]
        targets = {id(step): slot for slot, step in self._filled_by.items()}
        for step in self.steps:
            target = targets.get(id(step))
            if step.action is not Read.CONSTANT:
                stretches[self._stretch_of(target or max(_sources(step)))].append((step, target))

        needed, guards = {*wanted}, []
        for index, steps in reversed(list(enumerate(stretches))):
            own = {target for _, target in steps if target is not None}
            roots = sorted({slot for step, _ in steps for slot in _sources(step)} - own - known.keys())
            if index == 0:
                roots = list(range(1, 1 + self._argument_count + len(self._keywords)))
                own.update((0, *roots))
            fetched = sorted(needed & own)
            needed.update(roots)
            renumbered, slots = _renumbered(steps, roots, known, is_first=index == 0)
            counts = (self._argument_count, self._keywords) if index == 0 else (len(roots), ())
            guard = Guard(renumbered, *counts, [slots[each] for each in fetched])
            fleeting = tuple(slots[each] for each in roots if each in self.from_outside)
            guards.append(
                StretchGuard(guard, tuple(roots) if index else (), tuple(fetched), fleeting, self._starts[index])
            )
        return guards[::-1]

    def _stretch_of(self, slot: int) -> int:
        return sum(start <= slot for start in self._starts) - 1


def _sources(step: Step) -> tuple[int, ...]:
    if step.action is Read.ASK:
        return ()
    return (step.slot, step.key) if step.action in _COMPARE_SLOTS else (step.slot,)


def _renumbered(
    steps: Sequence[tuple[Step, int | None]], roots: Sequence[int], known: dict[int, Any], is_first: bool
) -> tuple[list[Step], dict[int, int]]:
    """What an earlier stretch has found to be one known object is a constant here."""
    slots = {slot: place for place, slot in enumerate([0 if is_first else -1, *roots])}
    renumbered = []
    for step, target in steps:
        for slot in _sources(step):
            if slot not in slots:
                slots[slot] = len(slots)
                renumbered.append(Step(Read.CONSTANT, 0, known[slot]))
        key = slots[step.key] if step.action in _COMPARE_SLOTS else step.key
        renumbered.append(Step(step.action, slots.get(step.slot, 0), key))
        if target is not None:
            slots[target] = len(slots)
    return renumbered, slots
