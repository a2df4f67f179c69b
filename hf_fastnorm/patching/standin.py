"""A throw-away double of a module, to run its `forward` on without touching the module or its weights."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .trace import Untraceable

LARGEST_TENSOR = 1 << 20  # no norm's weight is bigger
PLAIN = (type(None), bool, int, float, str, tuple, torch.dtype, torch.device)


class StandIn:
    """Notes what `forward` reads: `tensors` get fresh ones in their place, `settings` are all the rest."""

    def __init__(self, module: nn.Module, original: type[nn.Module], replace: Callable[[str, Tensor], Tensor]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.settings: dict[str, Any] = {}
        self._replace = replace
        self._handed_out: dict[str, Any] = {}
        self._original = original
        self._double = object.__new__(_double_class(original))  # type: ignore[arg-type]
        state = {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(module).items()}
        state.pop("forward", None)
        object.__getattribute__(self._double, "__dict__").update(state, _stand_in=self)

    def forward(self, *inputs: Tensor) -> Any:
        output = self._original.forward(self._double, *inputs)
        if any(value != self.settings[path] for path, value in self._handed_out.items()):
            raise Untraceable("it changes its own attributes")
        return output

    def read(self, path: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            if "." in path or value.numel() > LARGEST_TENSOR or not value.is_floating_point():
                raise Untraceable(f"it reads the tensor `{path}`, which is not a norm's weight")
            if path not in self.tensors:
                self.tensors[path] = self._replace(path, value)
            return self.tensors[path]
        if isinstance(value, nn.Module):
            raise Untraceable(f"it uses the module `{path}`")
        if inspect.ismethod(value):
            return value
        if isinstance(value, list | dict | set):
            self.settings.setdefault(path, copy.copy(value))
            return self._handed_out.setdefault(path, copy.copy(value))
        if isinstance(value, PLAIN) or callable(value) or not hasattr(value, "__dict__") or hasattr(value, "_value_"):
            self.settings[path] = value
            return value
        return _Nested(self, path, value)


class _Nested:
    """Stands for an object that holds settings, such as a config."""

    def __init__(self, stand_in: StandIn, path: str, target: Any) -> None:
        vars(self)["_read"] = lambda name: stand_in.read(f"{path}.{name}", getattr(target, name))

    def __getattr__(self, name: str) -> Any:
        return self._read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Untraceable("it changes its own attributes")


@cache
def _double_class(original: type[nn.Module]) -> type[nn.Module]:
    def read(self: nn.Module, name: str) -> Any:
        state = object.__getattribute__(self, "__dict__")
        if name.startswith("__") or name in ("_parameters", "_buffers", "_modules"):
            return object.__getattribute__(self, name)
        try:
            value = object.__getattribute__(self, name)
        except AttributeError:
            value = original.__getattr__(self, name)
        return state["_stand_in"].read(name, value)

    def refuse(self: nn.Module, name: str, value: Any) -> None:
        raise Untraceable("it changes its own attributes")

    return type(original.__name__, (original,), {"__getattribute__": read, "__setattr__": refuse})
