"""What the parts of the tracer share: the guard and the trace as far as they are written."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple, NoReturn

import torch

from .ir import Kind, Node, Value, check
from .proxies import Proxy, Referent, referent_of, source_of
from .recorder import Recorder, Source

C_METHODS = (MethodDescriptorType, WrapperDescriptorType)
UNIQUE = {type(None), type(...), type(NotImplemented), bool, torch.dtype, torch.layout}  # equal only if identical
_IMMUTABLE = {*UNIQUE, int, float, str, bytes, torch.device, torch.memory_format}


class Stop(BaseException):
    """Ends a trace. It is no `Exception`, which the traced code might catch."""


class Restart(BaseException):
    """The code changes something that was taken to stay. Trace it again, with what `State.changing` now holds."""


TENSORS = object()  # in `State.changing`: the code writes into tensors from outside


class Effect(NamedTuple):
    """A change to a dict, a list or a tensor from outside. A play holds it back until its last check has passed."""

    method: Callable[..., Any]
    container: Any
    args: tuple[Any, ...]


class State(ABC):
    def __init__(self, recorder: Recorder, device: torch.device | None) -> None:
        self.recorder = recorder
        self.device = device  # on which the trace is to play. None for a region, whose trace only a kernel runs.
        self.refusal: str | None = None
        self.inputs: dict[Value, Source] = {}
        self.nodes: list[Node] = []
        self.kernels, self.module_calls = 0, 1
        self.max_copied_bytes = 0  # for each kernel, of the arguments that the code may write into
        self.numbers: dict[Hashable, Any] = {}  # the sizes, sums and checks so far, so that each is one node
        self.verdicts: dict[Hashable, Any] = {}  # what each kind of operation was seen to do
        self.answers: dict[Hashable, Any] = {}  # to questions about torch's state
        self.class_entries: dict[Hashable, Source | None] = {}
        self.effects: list[Effect] = []
        self.written: dict[int, Any] = {}  # by the `id` of a dict or list from outside: what the code has put in it
        self.replaced: dict[Source, Any] = {}  # what the code has read from a dict, and what it then put in its place
        self.shared_reads: list[tuple[Any, Any, Any]] = []  # of those that are no argument's: container, key, value
        self.changing: set[Hashable] = set()  # the keys of the integers among those, and perhaps TENSORS
        self.written_tensors: dict[Value, None] = {}  # the inputs that the code writes into
        self.context: dict[ContextVar[Any], Any] = {}  # what the code has set
        self.scopes: list[AbstractContextManager[Any]] = []  # each `with` that the code is inside of
        self.compares_identities = False  # the code has an `is` that could compare anything
        self.compared: dict[int, Source] = {}  # by slot: objects that must stay apart from the others of their class
        self.compared_attributes: set[str] = set()
        self.expected_errors: list[Any] = []  # that the code may handle

    @abstractmethod
    def wrap(self, source: Source, key: Hashable = None) -> Any:
        """What the code gets for a value from outside: a proxy, or the value itself if that cannot change."""

    @abstractmethod
    def call(self, callee: Proxy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def special_method(self, owner: Proxy, name: str, args: tuple[Any, ...], kwargs: Any = None) -> Any: ...

    @abstractmethod
    def notice(self, error: BaseException) -> None:
        """Hears of an exception that the code is handling."""

    def call_patched(self, forward: Any, patch: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Follows a patched module's bound `forward`. The patch does what that does."""
        return forward(*args, **kwargs)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason  # it stands even if the code catches everything
        raise Stop

    def require_play(self, reason: str) -> None:
        """Refuses what only a play can repeat, if the trace is a region's."""
        if self.device is None:
            self.refuse(reason)

    def require_known_change(self, key: Hashable) -> None:
        if key not in self.changing:
            self.changing.add(key)
            raise Restart

    def wrap_constant(self, value: Any) -> Any:
        return self.wrap(self.recorder.constant(value, getattr(value, "__name__", "")))

    def real(self, value: Any) -> Any:
        """The class or function behind a proxy."""
        if type(value) is not Proxy:
            return value
        if (source := source_of(value)) is None or not is_pinned(source.value):
            self.refuse(f"it goes by the identity of `{referent_of(value).name}`")
        return source.value

    def keep_apart(self, value: Any) -> None:
        """Has the guard require that no other object of the trace is this one."""
        if (source := source_of(value)) is not None and referent_of(value).example is None:
            self.compared[source.slot] = source
        elif type(value) is Proxy:
            self.compares_identities |= referent_of(value).example is not None
        elif type(value) not in UNIQUE and is_immutable(value):
            self.compares_identities = True

    def input_for(self, source: Source, shape: tuple[int, ...] | None = None) -> Value:
        self.inputs[value := Value(shape)] = source
        return value

    def value_of(self, referent: Referent) -> Value:
        """For an object from outside, which the trace takes as an input from its first use on."""
        if referent.value is None:
            assert referent.source is not None
            referent.value = self.input_for(referent.source)
        return referent.value

    def add(self, function: Callable[..., Any], args: Sequence[Any], kind: Kind = Kind.SIZE) -> Value:
        """Adds a call that gives no tensor. Its arguments are values and constants, not nested."""
        inputs = [argument for argument in args if type(argument) is Value]
        self.nodes.append(Node(function, tuple(args), {}, inputs, result := Value(), kind))
        return result

    def check(self, value: Value, expected: Any) -> Any:
        """Has a play stop unless the value is the expected one, and returns that."""
        if (check, value) not in self.numbers:
            self.numbers[check, value] = expected
            self.nodes.append(Node(check, (value, expected, self.kernels), {}, (value,), None, Kind.SIZE))
        return expected


def is_immutable(value: Any) -> bool:
    if type(value) in (tuple, torch.Size, frozenset):
        return all(map(is_immutable, value))
    return type(value) in _IMMUTABLE


def is_pinned(value: Any) -> bool:
    """Whether the guard requires this very object. Such a thing lasts, and is the same for all like modules."""
    kind = type(value)
    if kind is FunctionType:  # any other function may be one of many alike, and hold a weight
        return value.__closure__ is None and "<" not in value.__qualname__
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | type | None)
    return issubclass(kind, (type, ModuleType, enum.Enum, CodeType, ContextVar, *C_METHODS))
