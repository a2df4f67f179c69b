"""Runs code on stand-ins, to learn all that it depends on and that it has no effects.

The code reaches no real object that it could change. What it reads goes into a guard. What it does beyond reading and
computing is refused, before it happens.
"""

from __future__ import annotations

import enum
import numbers
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import combinations
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ...errors import Declined, raise_if_foreign
from ..guard import Check, Guard, Read
from . import attributes, calls, functions, tensors
from .recorder import Recorder, Source
from .standins import BINARY_METHODS, NO_SLOT, Role, Shape, StandIn, map_nested, role_of

_UNIQUE = {type(None), type(...), type(NotImplemented), bool, torch.dtype, torch.layout}  # equal only if identical
_IMMUTABLE = {*_UNIQUE, int, float, str, bytes, torch.device, torch.memory_format}
LONGEST_SEQUENCE = 256  # a longer list or tuple would make the guard slow


class Watched(NamedTuple):
    result: Any  # what the function returned
    guard: Guard
    probes: list[Tensor]  # what `probe_for` gave, in the order of the guard's operands
    reads_leading_sizes: bool  # it looked at a size other than a tensor's last


class Refused(Declined):
    """The code must run as it is. So it is likely to remain, for such operands, while `guard` holds."""

    def __init__(self, reason: str, guard: Guard) -> None:
        super().__init__(reason)
        self.guard = guard


class _Stop(BaseException):
    """Not an `Exception`, which the watched code might catch."""


def watch(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], probe_for: Callable[[Tensor], Tensor]
) -> Watched:
    """Calls the function with `probe_for(tensor)` in place of each tensor that it meets. Raises `Refused`.

    The guard does not cover the tensors' types, dtypes, devices and shapes, grad mode or autocast: the caller must.
    It must also see to what torch's operations do, such as drawing random numbers or writing to a probe.
    """
    watcher = Watcher(Recorder(len(args), tuple(kwargs)), probe_for)
    try:
        result = watcher.run(function, args, kwargs)
        if watcher.refusal is not None:
            raise Refused(watcher.refusal, watcher.recorder.guard())
        return Watched(result, watcher.recorder.guard(), watcher.probes, watcher.reads_leading_sizes)
    finally:
        vars(watcher).clear()  # it is in a cycle with its stand-ins, which would keep the modules alive


class Watcher:
    def __init__(self, recorder: Recorder, probe_for: Callable[[Tensor], Tensor]) -> None:
        self.recorder = recorder
        self.refusal: str | None = None
        self.probes: list[Tensor] = []
        self.reads_leading_sizes = self.compares_identities = False
        self.compared_attributes: set[str] = set()
        self.scopes: list[AbstractContextManager[Any]] = []  # each `with` that the code is inside of
        self._probe_for = probe_for
        self._by_slot: dict[int, Any] = {}  # the stand-ins
        self._by_id: dict[int, tuple[Source, Any]] = {}  # and the first for each object, so that `is` works
        self._results: WeakValueDictionary[int, StandIn] = WeakValueDictionary()  # freed when the code drops them
        self._values: list[Source] = []  # those that are guarded by value
        self._operands: list[Source] = []
        self._compared: dict[int, Source] = {}  # by slot, objects on the right side of an `is`
        self._lists: list[tuple[str, list[Any], tuple[Any, ...]]] = []  # name, copy, and what it held at first

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result, unless it sets `refusal`."""
        code = getattr(function, "__code__", None)
        declared = code.co_varnames[: code.co_argcount] if type(function) is FunctionType and code else ()
        names = ["function", *(*declared, *["argument"] * len(args))[: len(args)], *kwargs]
        try:
            roots = enumerate((function, *args, *kwargs.values()))
            callee, *given = (self.stand_in(Source(slot, value, names[slot])) for slot, value in roots)
            result = callee(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
            self._check_what_is_left()
            return self._returned(result)
        except _Stop:
            pass
        except Exception as error:
            raise_if_foreign(error)
            self.refusal = self.refusal or tensors.describe_error(error)
        finally:
            while self.scopes:
                self.scopes.pop().__exit__(None, None, None)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason  # it stands even if the code catches everything
        raise _Stop

    def stand_in(self, source: Source, stored: bool = True) -> Any:
        """What the code gets for this value. Unless it is `stored`, each read makes a new object."""
        if source.slot not in self._by_slot:
            self._by_slot[source.slot] = self._new_stand_in(source, stored)
        return self._by_slot[source.slot]

    def stand_in_for_class(self, cls: type) -> Any:
        return self.stand_in(self.recorder.constant(cls, cls.__name__))

    def stand_in_for_result(self, tensor: Tensor) -> Any:
        """An operation such as `to` may return its operand."""
        if id(tensor) in self._by_id:
            return self._by_id[id(tensor)][1]
        return self._results.setdefault(id(tensor), StandIn(Role(self, Source(NO_SLOT, tensor, "a tensor"), tensor)))

    def attribute(self, owner: StandIn, name: str) -> Any:
        found = (attributes if role_of(owner).probe is None else tensors).get(self, owner, name)
        if name in self.compared_attributes and type(found) is not MethodType:  # a method is made anew each time
            self.compares_with(found)
        return found

    def call(self, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return calls.call(self, callee, args, kwargs)

    def call_patched(self, module: StandIn, patch: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Our `forward` does what the class's does."""
        return calls.type_of(self, module).forward(module, *args, **kwargs)

    def compares_with(self, value: Any) -> None:
        if type(value) is StandIn and role_of(value).probe is None:
            self._compared[role_of(value).source.slot] = role_of(value).source
        elif type(value) not in _UNIQUE and id(value) not in calls.PURE_IDS:
            self.compares_identities = True

    def special_method(self, owner: StandIn, name: str, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        source = role_of(owner).source
        cls = type(source.value)
        method = attributes.find_in_class(self, cls, name)
        if method is None:
            if name == "__bool__":
                return attributes.find_in_class(self, cls, "__len__") is None or len(owner) > 0
            if name in BINARY_METHODS:
                return NotImplemented
            self.refuse(f"it uses `{source.name}` in a way that a {cls.__name__} does not support")
        by_identity = getattr(method.value, "__objclass__", None) in (object, BuiltinFunctionType)
        if by_identity and name in ("__eq__", "__ne__", "__hash__"):
            self.recorder.pin(method)
            self.compares_identities = True
            return getattr(object, name)(owner, *args)
        if issubclass(cls, enum.Enum) and type(method.value) in attributes.C_METHODS:  # one that is a string too
            return self.recorder.pin(method)(source.value, *(calls.real(self, each) for each in args))
        return attributes.bind(self, method, owner, cls)(*args, **kwargs or {})

    @staticmethod
    def is_pinned(value: Any) -> bool:
        """Whether the guard requires this very object. Such a thing lasts, and is the same for all like modules."""
        kind = type(value)
        if kind is FunctionType:
            return functions.is_top_level(value)
        if kind is BuiltinFunctionType:
            return isinstance(value.__self__, ModuleType | type | None)
        return issubclass(kind, (type, ModuleType, enum.Enum, *attributes.C_METHODS))

    def _new_stand_in(self, source: Source, stored: bool) -> Any:
        recorder, value, kind = self.recorder, source.value, type(source.value)
        if is_immutable(value):
            recorder.require(Check.IS if kind in _UNIQUE else Check.SAME, source, value)
            self._values += [source] * stored
            return value
        if issubclass(kind, Tensor):
            return self._new_operand(source)
        if id(value) in calls.PURE_IDS or (kind.__module__ == "numpy" and issubclass(kind, numbers.Number)):
            return recorder.pin(source)

        pinned = self.is_pinned(value)
        (recorder.pin if pinned else recorder.pin_type)(source)
        if kind is MethodType:
            return MethodType(*(self.stand_in(recorder.attribute(source, name)) for name in ("__func__", "__self__")))
        if id(value) not in self._by_id:
            is_short = kind in (tuple, list) and len(value) <= LONGEST_SEQUENCE
            self._by_id[id(value)] = source, self._copy(source) if is_short else StandIn(Role(self, source))
        first, stand_in = self._by_id[id(value)]
        if not pinned and first.slot != source.slot:
            recorder.require(Check.IS_SLOT, source, first.slot)
        return stand_in

    def _new_operand(self, source: Source) -> StandIn:
        self.recorder.require(Check.IS_INSTANCE, source, Tensor)
        self.recorder.operand_slots.append(source.slot)
        self._operands.append(source)
        try:
            probe = self._probe_for(source.value)
        except Declined as refusal:
            self.refuse(f"it reads `{source.name}`: {refusal}")
        self.probes.append(probe)
        stand_in = StandIn(Role(self, source, probe))
        self._by_id[id(probe)] = source._replace(slot=NO_SLOT, value=probe), stand_in
        return stand_in

    def _copy(self, source: Source) -> tuple[Any, ...] | list[Any]:
        recorder = self.recorder
        if type(source.value) is list:
            items = self.stand_in(recorder.read(Read.APPLY, source, tuple, source.name), stored=False)
            self._lists.append((source.name, list(items), items))
            return self._lists[-1][1]
        length = self.stand_in(recorder.read(Read.APPLY, source, len), stored=False)
        return tuple(
            self.stand_in(recorder.read(Read.ITEM, source, at, f"{source.name}[{at}]")) for at in range(length)
        )

    def _returned(self, result: Any) -> Any:
        return map_nested(_unwrapped, result)

    def _check_what_is_left(self) -> None:
        for name, copy, items in self._lists:
            if len(copy) != len(items) or not all(map(operator.is_, copy, items)):
                self.refuse(f"it changes `{name}`")
        if self.scopes:
            self.refuse("it changes autocast or grad mode")
        self._guard_identities()

    def _guard_identities(self) -> None:
        """No stand-in hears of an `is`, so all that it might have compared must stay as alike or as apart as it is."""
        objects = [source for source, _ in self._by_id.values() if source.slot != NO_SLOT]
        pairs = [(a, b) for a in objects for b in self._compared.values() if a.value is not b.value]
        if self.compares_identities:
            pairs = list(combinations([*self._operands, *objects], 2))
            for source in self._values:
                self.recorder.pin(source)
        for a, b in pairs:
            if a.value is b.value:
                self.refuse(f"it uses `is`, and `{a.name}` and `{b.name}` are one tensor")
            alike = type(a.value) is type(b.value) or {a.slot, b.slot} <= set(self.recorder.operand_slots)
            if alike and not (self.is_pinned(a.value) and self.is_pinned(b.value)):
                self.recorder.require(Check.IS_NOT_SLOT, a, b.slot)


def is_immutable(value: Any) -> bool:
    if type(value) in (tuple, torch.Size, frozenset):
        return len(value) <= LONGEST_SEQUENCE and all(map(is_immutable, value))
    return type(value) in _IMMUTABLE


def _unwrapped(value: Any) -> Any:
    if type(value) is StandIn:
        watcher, source, probe = role_of(value)
        if probe is None and source.slot == NO_SLOT:
            watcher.refuse("it returns a module that it has made")
        return source.value if probe is None else probe
    return value.whole() if type(value) is Shape else value
