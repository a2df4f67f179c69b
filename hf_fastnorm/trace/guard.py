"""What a piece of code depends on, as data: steps that read values, starting from its arguments, and check them.

Values are kept in numbered slots: first the function, its arguments and its keyword arguments, then one for each read.
csrc/host/guard.cpp runs the same steps as `_evaluate` does, faster.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import native
from ..errors import raise_if_foreign

MISSING: Any = object()  # what reading an absent attribute or item gives


class Read(IntEnum):
    CONSTANT = 0  # the key itself
    ATTRIBUTE = 1
    ITEM = 2  # of a dict, whatever its class overrides, or of a tuple
    NAMESPACE = 3  # an object's `__dict__`
    FIELD = 4  # an attribute such as `__code__`, by its descriptor, which saves looking that up
    LENGTH = 5  # of a dict, whatever its class overrides
    APPLY = 6  # key(value)
    ASK = 7  # key(), for state such as the default dtype


class Check(IntEnum):
    IS = 8
    SAME = 9  # as `same` has it
    TYPE_IS = 10
    IS_INSTANCE = 11
    IS_SLOT = 12  # the key is another slot's number
    IS_NOT_SLOT = 13


class GuardStep(NamedTuple):
    action: Read | Check
    slot: int  # of the value that it acts on
    key: Any


def same(a: Any, b: Any) -> bool:
    """For immutable values. Unlike `==` it tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, float):
        return struct.pack("d", a) == struct.pack("d", b)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b)


READS: dict[int, Callable[[Any, Any], Any]] = {
    Read.CONSTANT: lambda value, key: key,
    Read.ATTRIBUTE: lambda value, key: getattr(value, key, MISSING),
    Read.ITEM: lambda value, key: dict.get(value, key, MISSING) if isinstance(value, dict) else value[key],
    Read.NAMESPACE: lambda value, key: object.__getattribute__(value, "__dict__"),
    Read.FIELD: lambda value, key: key.__get__(value),
    Read.LENGTH: lambda value, key: dict.__len__(value),
    Read.APPLY: lambda value, key: key(value),
    Read.ASK: lambda value, key: key(),
}
_CHECKS: dict[int, Callable[[Any, Any, list[Any]], bool]] = {
    Check.IS: lambda value, key, slots: value is key,
    Check.SAME: lambda value, key, slots: same(value, key),
    Check.TYPE_IS: lambda value, key, slots: type(value) is key,
    Check.IS_INSTANCE: lambda value, key, slots: key in type(value).__mro__,
    Check.IS_SLOT: lambda value, key, slots: value is slots[key],
    Check.IS_NOT_SLOT: lambda value, key, slots: value is not slots[key],
}
_FORMS: dict[int, str] = {  # how each step is printed
    Read.CONSTANT: "{key}",
    Read.ATTRIBUTE: "{value}.{name}",
    Read.ITEM: "{value}[{key}]",
    Read.NAMESPACE: "vars({value})",
    Read.FIELD: "{value}.{name}",
    Read.LENGTH: "len({value})",
    Read.APPLY: "{key}({value})",
    Read.ASK: "{key}()",
    Check.IS: "{value} is {key}",
    Check.SAME: "{value} == {key}",
    Check.TYPE_IS: "type({value}) is {key}",
    Check.IS_INSTANCE: "isinstance({value}, {key})",
    Check.IS_SLOT: "{value} is {key}",
    Check.IS_NOT_SLOT: "{value} is not {key}",
}
_PLAIN = (NoneType, bool, int, float, str, attrgetter, torch.dtype, torch.device, torch.layout)


class Guard:
    """`operands(function, args, kwargs)` gives the tensors that the code would meet, or None if it might act otherwise.

    A guard starts from the arguments, so it serves all like modules, and keeps neither them nor their weights alive.
    """

    def __init__(
        self,
        steps: Sequence[GuardStep],
        argument_count: int,
        keywords: Sequence[str],
        operand_slots: Sequence[int],
        names: Mapping[int, str] = {},
    ) -> None:
        """`names` says what the code calls the values in some slots."""
        self._names = names
        self.steps, self.argument_count = tuple(steps), argument_count
        self.keywords, self.operand_slots = tuple(keywords), tuple(operand_slots)
        self._compiled = native.extension and native.extension.compile_guard(
            self.steps, argument_count, self.keywords, self.operand_slots, MISSING
        )

    @property
    def operands(self) -> Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Tensor, ...] | None]:
        return self._compiled or self._evaluate

    def remembering(self, fleeting: tuple[int, ...]) -> Callable[..., tuple[Any, ...] | None]:
        """As `operands`, but faster if it always gets the same module. `fleeting` are the other arguments' slots."""
        return native.extension.remembering(self._compiled, fleeting) if self._compiled else self._evaluate

    def fetch(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...] | None:
        """The tensors from the same places, whether or not the guard holds."""
        reads = [step for step in self.steps if step.action in READS]
        found = self._evaluate(function, args, kwargs, reads)
        return found if found and all(type(each) in (Tensor, nn.Parameter) for each in found) else None

    def checks_the_same_as(self, other: Guard) -> bool:
        outlines = [(guard.argument_count, guard.keywords, len(guard.steps)) for guard in (self, other)]
        return outlines[0] == outlines[1] and all(map(_same_step, self.steps, other.steps))

    def failure(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """The first step that fails on this call, as Python, with the value that it met. None if the guard holds."""
        if len(args) != self.argument_count or tuple(kwargs) != self.keywords:
            return f"len(args) == {self.argument_count} and tuple(kwargs) == {self.keywords}"
        slots = [function, *args, *kwargs.values()]
        if (failed := _first_failure(self.steps, slots)) is None:
            return None
        return f"{self._expressions()[failed]}  (met {_brief(slots[self.steps[failed].slot])})"

    def __str__(self) -> str:
        """The checks as Python, one to a line."""
        lines = zip(self.steps, self._expressions(), strict=True)
        return "\n".join(expression for step, expression in lines if step.action in _CHECKS)

    def _expressions(self) -> list[str]:
        """One for each step."""
        slots = ["function", *(f"args[{index}]" for index in range(self.argument_count)), *self.keywords]
        slots, expressions = [self._names.get(slot, name) for slot, name in enumerate(slots)], []
        for action, slot, key in self.steps:
            other = slots[key] if action in (Check.IS_SLOT, Check.IS_NOT_SLOT) else _brief(key)
            name = key if type(key) is str else getattr(key, "__name__", "") if action == Read.FIELD else ""
            expressions.append(_FORMS[action].format(value=slots[slot], key=other, name=name))
            if action in READS:
                slots.append(self._names.get(len(slots)) or expressions[-1])
        return expressions

    def _evaluate(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], steps: Sequence[GuardStep] | None = None
    ) -> tuple[Tensor, ...] | None:
        if len(args) != self.argument_count or tuple(kwargs) != self.keywords:
            return None
        slots = [function, *args, *kwargs.values()]
        if _first_failure(self.steps if steps is None else steps, slots) is not None:
            return None
        return tuple(slots[slot] for slot in self.operand_slots)


def _first_failure(steps: Sequence[GuardStep], slots: list[Any]) -> int | None:
    """Runs the steps, adding to `slots`, and gives the index of the first that fails or raises."""
    for index, (action, slot, key) in enumerate(steps):
        try:
            if action in READS:
                slots.append(READS[action](slots[slot], key))
            elif not _CHECKS[action](slots[slot], key, slots):
                return index
        except Exception as error:  # the code itself will meet it
            raise_if_foreign(error)
            return index
    return None


def _brief(value: Any) -> str:
    """A short name for a value. It calls no `__repr__` of the user's, nor a tensor's, which would synchronise."""
    kind = type(value)
    if value is MISSING:
        return "MISSING"
    if kind in (tuple, torch.Size):
        return f"({', '.join(map(_brief, value))})"
    if issubclass(kind, type | FunctionType | BuiltinFunctionType | ModuleType):
        return str(value.__qualname__ if kind is FunctionType else value.__name__)
    if kind is partial:
        return f"partial({', '.join(map(_brief, (value.func, *value.args)))})"
    if kind is CodeType:
        return f"<code of {value.co_name}>"
    return repr(value) if kind in _PLAIN else f"<{kind.__name__}>"


def _same_step(a: GuardStep, b: GuardStep) -> bool:
    by_identity = a.action in (Read.CONSTANT, Check.IS)
    return a[:2] == b[:2] and (a.key is b.key if by_identity else same(a.key, b.key))
