"""Parts of Python's library that layers use, and that a watch cannot follow since they are written in C."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from ..runtime.guard import MISSING, Read
from ..runtime.watching.standins import NO_SLOT, StandIn, role_of

if TYPE_CHECKING:
    from .watcher import LayerWatcher


def _pinned(watcher: LayerWatcher, value: Any) -> Any:
    """The guard keeps what it pins alive, so that must hold no weights."""
    source = role_of(value).source if type(value) is StandIn else None
    real = source and source.value
    is_empty_module = isinstance(real, nn.Module) and not (real._modules or real._parameters or real._buffers)
    if source is None or source.slot == NO_SLOT or not (is_empty_module or type(real) in (ContextVar, FunctionType)):
        watcher.refuse("it goes by the identity of an object")
    return watcher.recorder.pin(source)


class _Identity(int):
    """It differs from layer to layer. Being no plain number, it cannot get into a script."""


def _id(watcher: LayerWatcher, value: Any) -> int:
    if type(value) is not StandIn or role_of(value).source.slot not in watcher.recorder.from_layer:
        number = id(_pinned(watcher, value))
    else:
        number = _Identity(id(role_of(value).source.value))
    watcher.compares_with(value)
    return number


class _Token(NamedTuple):
    before: Any


def _get(watcher: LayerWatcher, stand_in: Any, *default: Any) -> Any:
    variable = _pinned(watcher, stand_in)
    if variable in watcher.context:
        return watcher.context[variable]
    found = watcher.recorder.read(Read.ASK, None, partial(variable.get, MISSING), variable.name)
    if watcher.recorder.pin(found) is not MISSING:
        watcher.refuse(f"it reads the context variable `{variable.name}`")
    return variable.get(*default)


def _set(watcher: LayerWatcher, stand_in: Any, value: Any) -> _Token:
    variable = _pinned(watcher, stand_in)
    token = _Token(watcher.context.get(variable, MISSING))
    watcher.context[variable] = value
    return token


def _reset(watcher: LayerWatcher, stand_in: Any, token: _Token) -> None:
    watcher.context[variable := _pinned(watcher, stand_in)] = token.before
    if token.before is MISSING:
        del watcher.context[variable]


def _signature(watcher: LayerWatcher, callee: Any) -> inspect.Signature:
    stand_in: Any = callee.__func__ if type(callee) is MethodType else callee
    function, source, recorder = _pinned(watcher, stand_in), role_of(stand_in).source, watcher.recorder
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        recorder.pin(recorder.field(source, FunctionType, name))
    if recorder.pin(recorder.read(Read.LENGTH, recorder.read(Read.NAMESPACE, source), None)):
        watcher.refuse(f"it inspects `{source.name}`, which is wrapped")
    return inspect.signature(MethodType(function, object) if type(callee) is MethodType else function)


_HANDLED: dict[Any, Callable[..., Any]] = {
    id: _id,
    inspect.signature: _signature,
    ContextVar.get: _get,
    ContextVar.set: _set,
    ContextVar.reset: _reset,
}
HANDLERS = {id(function): handler for function, handler in _HANDLED.items()}
