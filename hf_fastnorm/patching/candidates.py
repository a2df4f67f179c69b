"""Rules out the modules that can be neither a norm nor an activation, so that their code is never run for a trace."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._compat import GLOBAL_HOOKS, HOOKS
from ..recompiling import nested_codes
from .syntax.find import ACTIVATION_NAME

# Any norm's code must name one of these somewhere. Only the trace says whether it is one.
STATISTIC_NAME = re.compile("norm|rms|mean|sqrt|var|std", re.IGNORECASE)


def objection_to(module: nn.Module) -> str | None:
    """In words for a module that is called a norm."""
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if module._modules:
        return "it has modules inside it"
    torchs_norm, home = isinstance(module, nn.LayerNorm | nn.RMSNorm), getattr(cls.forward, "__module__", None) or ""
    if not torchs_norm and home.startswith("torch.") and home != nn.ReLU.__module__:
        return "it does not normalise along the last dimension"
    tensors = own_tensors(module).values()
    if any(map(nn.parameter.is_lazy, tensors)):
        return "its parameters are not initialised yet"
    if any(tensor.ndim > 2 for tensor in tensors) or (torchs_norm and len(vars(module)["normalized_shape"]) > 1):
        return "it normalises over several dimensions"
    if sum(input_parameters(cls.forward)) > 2 or isinstance(module, nn.Linear | nn.Embedding):
        return "it takes other inputs than a norm does"
    if not _has_telling_names(cls) and not _tell(_names_used(vars(module).values(), set())):
        return "it takes no statistics"
    return None


def is_whole_model(module: nn.Module) -> bool:
    return hasattr(type(module), "save_pretrained")


def has_plain_forward(cls: type[nn.Module]) -> bool:
    """Whether it is a function that takes the module. A mock or a static method is not."""
    return type(inspect.getattr_static(cls, "forward")) is FunctionType


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    held = {**module._parameters, **module._buffers, **vars(module)}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def home_of(function: Any) -> str:
    """The module that a function was written in. `functools.wraps` copies `__module__`, but not this."""
    function = getattr(function, "__func__", function)
    return str(function.__globals__.get("__name__")) if isinstance(function, FunctionType) else ""


def runs_only_torchs_code(module: nn.Module) -> bool:
    """Whether calling it runs a `forward` of torch's and nothing else."""
    has_hooks = any(map(vars(module).get, HOOKS)) or any(GLOBAL_HOOKS)
    return not (has_hooks or module._compiled_call_impl) and home_of(module.forward).startswith("torch.nn.")


def input_parameters(forward: Callable[..., Any]) -> list[bool]:
    """For each positional parameter after `self`, whether it is required.

    From the code itself: `inspect.signature` evaluates annotations, which may name what is not there.
    """
    function = inspect.unwrap(forward)
    if not isinstance(function, FunctionType):
        return [True]
    count, optional = function.__code__.co_argcount - 1, len(function.__defaults__ or ())
    return [index < count - optional for index in range(count)]


_telling: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


def _has_telling_names(cls: type[nn.Module]) -> bool:
    if (known := _telling.get(cls)) is not None:
        return known
    classes = [base for base in cls.__mro__ if base not in (nn.Module, object)]
    members = [value for owner in classes for name, value in vars(owner).items() if name != "__init__"]
    is_activation = "Activation" in cls.__name__ or cls.__module__ == nn.ReLU.__module__
    return _telling.setdefault(cls, is_activation or _tell((cls.__name__, *_names_used(members, set()))))


def _tell(names: Iterable[str]) -> bool:
    return any(STATISTIC_NAME.search(name) or ACTIVATION_NAME.search(name) for name in names)


def _names_used(values: Iterable[Any], seen: set[FunctionType]) -> Iterator[str]:
    """By the functions among these values, and by the global functions that those call."""
    for value in values:
        function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            codes = function.__code__, *nested_codes(function.__code__)
            names = [name for code in codes for name in (*code.co_names, *code.co_freevars)]
            yield from names
            yield from _names_used(map(function.__globals__.get, names), seen)
