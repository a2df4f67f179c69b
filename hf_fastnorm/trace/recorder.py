"""Writes a guard: reads real values, and notes each read and what was assumed of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from .guard import MISSING, READS, Check, Guard, GuardStep, Read

_ALL = -1
_IS, _TYPE_IS = Check.IS, Check.TYPE_IS
_TABLES = {"_parameters", "_buffers", "_modules"}  # what a module keeps in these, its user knows as attributes
_new_step = partial(tuple.__new__, GuardStep)  # a whole model takes tens of thousands


class Source:
    """A real value, and the slot in which the guard finds it again."""

    __slots__ = ("action", "is_argument", "items", "name", "required", "slot", "value")

    def __init__(self, slot: int, value: Any, name: str, is_argument: bool, action: Read = Read.ITEM) -> None:
        self.slot, self.value, self.name, self.action = slot, value, name, action
        self.is_argument = is_argument  # or reached through one, and so likely to differ at the next call
        self.items: Any = None  # of a dict: the sources of those that were read, by key
        self.required = _ALL if action is Read.CONSTANT else 0  # a bit for each kind of check that it has

    @property
    def is_constant(self) -> bool:
        return self.action is Read.CONSTANT


class Recorder:
    def __init__(self, argument_count: int, keywords: tuple[str, ...]) -> None:
        self.steps: list[GuardStep] = []
        self._argument_count, self._keywords = argument_count, keywords
        self._slot_count = 1 + argument_count + len(keywords)
        self._sources: dict[tuple[Read, int, Hashable], Source] = {}
        self._names: dict[int, str] = {}
        self._apart: set[tuple[int, int]] = set()

    def guard(self, operands: Sequence[Source]) -> Guard:
        return Guard(self.steps, self._argument_count, self._keywords, [each.slot for each in operands], self._names)

    def root(self, slot: int, value: Any, name: str) -> Source:
        """The function, or one of its arguments. The first of those is the module, which stays from call to call."""
        self._names[slot] = name
        return Source(slot, value, name, is_argument=slot > 1)

    def close(self) -> None:
        """Lets go of the real values."""
        for source in self._sources.values():
            source.value = source.items = None

    def read(self, action: Read, source: Source | None, key: Any = None, name: str = "") -> Source:
        """A repeated read is one step."""
        identity = action, source.slot if source else 0, key if type(key) is str else id(key)
        if (found := self._sources.get(identity)) is None:
            found = self._sources[identity] = self._read_anew(action, source, key, name)
        return found

    def item(self, mapping: Source, key: Any) -> Source:
        """Of a dict or a tuple. One that is absent is required to stay so."""
        if mapping.items is None:
            mapping.items = {}
        if (found := mapping.items.get(key)) is None:
            name = f"{mapping.name}.{key}" if type(key) is str else f"{mapping.name}[{key!r}]"
            found = mapping.items[key] = self._read_anew(Read.ITEM, mapping, key, name)
            found.name = mapping.name if key in _TABLES else name
            if found.value is MISSING:
                self.pin(found)
        return found

    def _read_anew(self, action: Read, source: Source | None, key: Any, name: str) -> Source:
        slot, value, is_argument = (source.slot, source.value, source.is_argument) if source else (0, None, False)
        found = Source(self._slot_count, READS[action](value, key), name, is_argument, action)
        self.steps.append(_new_step((action, slot, key)))
        self._names[self._slot_count] = name
        self._slot_count += 1
        return found

    def constant(self, value: Any, name: str = "") -> Source:
        return self.read(Read.CONSTANT, None, value, name)

    def attribute(self, source: Source, name: str) -> Source:
        return self.read(Read.ATTRIBUTE, source, name, f"{source.name}.{name}")

    def field(self, source: Source, cls: type, name: str) -> Source:
        """An attribute that a class written in C defines, and that always has a value."""
        return self.read(Read.FIELD, source, vars(cls)[name], f"{source.name}.{name}")

    def require(self, check: Check, source: Source, key: Any) -> None:
        if not source.required >> check & 1:
            source.required |= 1 << check
            self.steps.append(_new_step((check, source.slot, key)))

    def require_apart(self, a: Source, b: Source) -> None:
        if (a.slot, b.slot) not in self._apart:
            self._apart.add((a.slot, b.slot))
            self.steps.append(GuardStep(Check.IS_NOT_SLOT, a.slot, b.slot))

    def pin(self, source: Source) -> Any:
        """Requires this very object, and returns it. The guard keeps it alive."""
        self.require(_IS, source, source.value)
        return source.value

    def pin_type(self, source: Source) -> Any:
        self.require(_TYPE_IS, source, type(source.value))
        return type(source.value)

    def pin_answer(self, question: Callable[[], Any]) -> Any:
        """Requires that the function gives the same as it does now, and returns that."""
        answer = self.read(Read.ASK, None, question)
        self.require(Check.SAME, answer, answer.value)
        return answer.value

    def include(self, guard: Guard, function: Source) -> None:
        """Takes over the steps of a guard for a function without arguments."""
        sources = [function]
        for action, slot, key in guard.steps:
            if isinstance(action, Read):
                sources.append(self.read(action, None if action is Read.CONSTANT else sources[slot], key))
            else:
                self.require(action, sources[slot], key)
