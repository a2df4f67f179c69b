"""A throw-away double of a module, to run its `forward` on without touching the module or its weights."""

from __future__ import annotations

import copy
import enum
import inspect
import numbers
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .trace import Untraceable

LARGEST_TENSOR = 1 << 20  # no norm's weight is bigger
PLAIN = (type(None), numbers.Number, str, enum.Enum, torch.dtype, torch.device)


class Unregistered(nn.Module):
    """As a first base, keeps a class of ours from the original's `__init_subclass__`, which may fill a registry."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        pass


class Settings:
    """What a trace depended on, other than tensors: attributes by their dotted paths, and the class's `forward`."""

    def __init__(self, forward: Callable[..., Any], values: dict[str, Any], absent: set[str]) -> None:
        self.paths = values.keys() | absent
        self.forward, self.absent = forward, [attrgetter(path) for path in absent]
        self.read: Callable[[Any], Any] = attrgetter(*values) if values else lambda module: ()
        self.values = next(iter(values.values())) if len(values) == 1 else tuple(values.values())

    def hold_for(self, module: nn.Module, original: type[nn.Module]) -> bool:
        try:
            same = original.forward is self.forward and bool(self.read(module) == self.values)
        except (AttributeError, RuntimeError):  # one is gone, or has become a tensor
            return False
        return same and not (self.absent and any(_exists(read, module) for read in self.absent))


def _exists(read: Callable[[nn.Module], Any], module: nn.Module) -> bool:
    try:
        read(module)
    except AttributeError:
        return False
    return True


class StandIn:
    """Notes what `forward` reads. `tensors` get fresh ones in their place, and nothing that it could change is real."""

    def __init__(self, module: nn.Module, original: type[nn.Module], replace: Callable[[str, Tensor], Tensor]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._values: dict[str, Any] = {}
        self._absent: set[str] = set()
        self._copies: dict[str, Any] = {}
        self._original, self._replace = original, replace
        self._double = object.__new__(_double_class(original))  # type: ignore[arg-type]
        state = {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(module).items()}
        state.pop("forward", None)
        object.__getattribute__(self._double, "__dict__").update(state, _stand_in=self)

    @property
    def settings(self) -> Settings:
        return Settings(self._original.forward, self._values, self._absent)

    def forward(self, *inputs: Tensor) -> Any:
        output = self._original.forward(self._double, *inputs)
        if any(not _is_plain(value) or value != self._values[path] for path, value in self._copies.items()):
            raise Untraceable("it changes its own attributes")
        return output

    def read(self, path: str, fetch: Callable[[], Any]) -> Any:
        try:
            value = fetch()
        except AttributeError:
            self._absent.add(path)
            raise
        if isinstance(value, Tensor):
            if "." in path or value.numel() > LARGEST_TENSOR or not value.is_floating_point():
                raise Untraceable(f"it reads the tensor `{path}`, which is not a norm's weight")
            if path not in self.tensors:
                self.tensors[path] = self._replace(path, value)
            return self.tensors[path]
        if inspect.ismethod(value) and (value.__self__ is self._double or isinstance(value.__self__, type)):
            self._values[f"{path}.__func__"] = value.__func__
            return value
        if _is_plain(value):
            self._values.setdefault(path, copy.deepcopy(value))
            return self._copies.setdefault(path, copy.deepcopy(value))
        if callable(value) or not hasattr(value, "__dict__"):
            raise Untraceable(f"it uses `{path}`, a {type(value).__name__}, which may have effects of its own")
        return _Nested(self, path, value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    free_builtin = inspect.isbuiltin(value) and isinstance(value.__self__, ModuleType | type | None)
    return isinstance(value, PLAIN) or inspect.isfunction(value) or free_builtin


class _Nested:
    """Stands for an object that holds settings, such as a config."""

    def __init__(self, stand_in: StandIn, path: str, target: Any) -> None:
        vars(self)["_read"] = lambda name: stand_in.read(f"{path}.{name}", lambda: getattr(target, name))

    def __getattr__(self, name: str) -> Any:
        return self._read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Untraceable("it changes its own attributes")


@cache
def _double_class(original: type[nn.Module]) -> type[nn.Module]:
    def fetch(self: nn.Module, name: str) -> Any:
        try:
            return object.__getattribute__(self, name)
        except AttributeError:
            return original.__getattr__(self, name)

    def read(self: nn.Module, name: str) -> Any:
        if name.startswith("__") or name in ("_parameters", "_buffers", "_modules"):
            return object.__getattribute__(self, name)
        return object.__getattribute__(self, "__dict__")["_stand_in"].read(name, lambda: fetch(self, name))

    def refuse(self: nn.Module, name: str, value: Any) -> None:
        raise Untraceable("it changes its own attributes")

    return type(original.__name__, (Unregistered, original), {"__getattribute__": read, "__setattr__": refuse})
