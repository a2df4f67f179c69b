"""Writes a guard: reads real values, and notes each read and what was assumed of it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from ..guard import READS, Check, Guard, Read, Step


class Source(NamedTuple):
    """A real value, and where the guard finds it again."""

    slot: int
    value: Any
    name: str  # for messages


class Recorder:
    def __init__(self, argument_count: int, keywords: tuple[str, ...]) -> None:
        self.operand_slots: list[int] = []
        self._argument_count, self._keywords = argument_count, keywords
        self._slot_count = 1 + argument_count + len(keywords)
        self.steps: list[Step] = []
        self._required: set[Hashable] = set()
        self._results: dict[tuple[Read, int, Hashable], tuple[int, Any]] = {}
        self._constant_slots: set[int] = set()

    def guard(self) -> Guard:
        return Guard(self.steps, self._argument_count, self._keywords, self.operand_slots)

    def read(self, action: Read, source: Source | None, key: Any = None, name: str = "") -> Source:
        """A repeated read is one step."""
        slot, value = (0, None) if source is None else (source.slot, source.value)
        identity = action, slot, key if type(key) is str else id(key)
        if identity not in self._results:
            self._results[identity] = self._slot_count, READS[action](value, key)
            self.steps.append(Step(action, slot, key))
            self._slot_count += 1
        return Source(*self._results[identity], name)

    def constant(self, value: Any, name: str = "") -> Source:
        source = self.read(Read.CONSTANT, None, value, name)
        self._constant_slots.add(source.slot)
        return source

    def attribute(self, source: Source, name: str) -> Source:
        return self.read(Read.ATTRIBUTE, source, name, f"{source.name}.{name}")

    def field(self, source: Source, cls: type, name: str) -> Source:
        """An attribute that a class written in C defines, and that always has a value."""
        return self.read(Read.FIELD, source, vars(cls)[name], f"{source.name}.{name}")

    def require(self, check: Check, source: Source, key: Any) -> None:
        identity = check, source.slot, id(key)
        if identity not in self._required and (source.slot not in self._constant_slots or check is Check.IS_NOT_SLOT):
            self._required.add(identity)
            self.steps.append(Step(check, source.slot, key))

    def pin(self, source: Source) -> Any:
        """Requires this very object, and returns it. The guard keeps it alive."""
        self.require(Check.IS, source, source.value)
        return source.value

    def pin_type(self, source: Source) -> Any:
        self.require(Check.TYPE_IS, source, type(source.value))
        return type(source.value)
