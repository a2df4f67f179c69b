"""Rules out the modules that cannot be a norm, so that their code is never run for a trace."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from .recognise import Unrecognised, input_parameters, own_tensors

# Any norm's code must name one of these somewhere. Only the trace says whether it is one.
STATISTIC = re.compile("norm|rms|mean|sqrt|var|std", re.IGNORECASE)


def require_candidate(module: nn.Module) -> None:
    """Raises `Unrecognised`."""
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        raise Unrecognised("it is TorchScript")
    if module._modules:
        raise Unrecognised("it has modules inside it")
    torchs_own = isinstance(module, nn.LayerNorm | nn.RMSNorm)
    if not torchs_own and getattr(cls.forward, "__module__", "").startswith("torch."):
        raise Unrecognised("it does not normalise along the last dimension")
    tensors = own_tensors(module).values()
    if any(map(nn.parameter.is_lazy, tensors)):
        raise Unrecognised("its parameters are not initialised yet")
    if any(tensor.ndim > 2 for tensor in tensors) or (torchs_own and len(vars(module)["normalized_shape"]) > 1):
        raise Unrecognised("it normalises over several dimensions")
    required = [each for each in input_parameters(cls.forward) if each.default is each.empty]
    if len(required) > 2 or isinstance(module, nn.Linear | nn.Embedding):
        raise Unrecognised("it takes other inputs than a norm does")

    classes = [base for base in cls.__mro__ if base not in (nn.Module, object)]
    members = [value for owner in (*classes, module) for name, value in vars(owner).items() if name != "__init__"]
    if not any(map(STATISTIC.search, (cls.__name__, *_names_used(members, set())))):
        raise Unrecognised("it takes no statistics")


def _names_used(values: Iterable[Any], seen: set[FunctionType]) -> Iterator[str]:
    """By the functions among these values, and by the global functions that those call."""
    for value in values:
        function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            names = list(_names_in(function.__code__))
            yield from names
            yield from _names_used(map(function.__globals__.get, names), seen)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
