"""Remembers, for each kind of call, whether and how it runs on a kernel. This is the hot path."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.autograd.forward_ad as forward_ad
from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from . import native
from .errors import Declined, NotNow
from .layout import VECTOR_BYTES
from .plan import Plan

FALLBACK = "original code: "
MOST_ROUTES = 1024
MODE_PROBES: tuple[Callable[[], int], ...] = (
    is_grad_enabled,
    partial(vars(forward_ad).__getitem__, "_current_level"),
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)


@dataclass(slots=True)
class Route:
    label: str  # the back end, or why there is none
    run: Callable[[Sequence[Tensor]], list[Tensor] | None] | None = None
    # For calls that need gradients: ties the results into the autograd graph.
    attach: Callable[[Sequence[Tensor], list[Tensor], Counter[str]], list[Tensor]] | None = None
    aligned: bool = True
    # A shortcut past the key: the route also serves tensors that pass `matches`, while `modes` is the same.
    modes: tuple[int, ...] | None = None
    matches: Callable[..., bool] = bool

    @classmethod
    def of(cls, plan: Plan) -> Route:
        return cls(plan.backend, plan.run, aligned=plan.aligned)


_NO_ROUTE = Route("")


Routes = dict[Hashable, Route]
Choose = Callable[[Sequence[Tensor]], Route]


class Router:
    """Serves one call site, and counts in `calls` how it was served.

    Its methods give the results, or None if the caller must run the original code.
    """

    __slots__ = ("_instead", "calls", "last")

    def __init__(self, calls: Counter[str], instead: str = FALLBACK) -> None:
        """`instead` goes in front of the reason when no kernel runs."""
        self.last, self._instead = _NO_ROUTE, instead
        self.calls = calls

    def repeat(self, tensors: tuple[Any, ...]) -> list[Tensor] | None:
        """Takes the last call's route, if that is right for this call too."""
        route = self.last
        if route.modes != _modes() or not route.matches(*tensors) or route.run is None:
            return None
        results = route.run(tensors)
        if results is None:
            return None
        self.calls[route.label] += 1
        return results if route.attach is None else route.attach(tensors, results, self.calls)

    def run(self, tensors: tuple[Any, ...], routes: Routes, choose: Choose) -> list[Tensor] | None:
        """Looks the call up in `routes`, which sites that `choose` alike may share."""
        route = self.last = _find(tensors, routes, choose)
        if route.run is None:
            self.calls[self._instead + route.label] += 1
            return None
        self.calls[route.label] += 1
        results = route.run(tensors)
        return results if route.attach is None or results is None else route.attach(tensors, results, self.calls)


def _modes() -> tuple[int, ...]:
    grad_enabled, forward_level, dispatch_modes, function_modes = MODE_PROBES
    return grad_enabled(), forward_level(), dispatch_modes(), function_modes()


def _find(tensors: tuple[Any, ...], routes: Routes, choose: Choose) -> Route:
    if reason := interception(tensors):
        return Route(reason)
    device_type = tensors[0].device.type
    modes, autocast = _modes(), autocast_dtype(device_type)
    key = (modes, autocast, *map(_signature, tensors))
    if (route := routes.get(key)) is not None:
        return route
    try:
        route = choose(tensors)
    except NotNow as refusal:
        return Route(str(refusal))
    except Declined as refusal:
        route = Route(str(refusal))
    if route.run is not None and route.aligned:
        route.matches, route.modes = _matcher(tensors, device_type, autocast), modes
    if len(routes) >= MOST_ROUTES:
        routes.clear()
    routes[key] = route
    return route


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def interception(tensors: Sequence[Any]) -> str | None:
    """Why these operands are more than memory that a kernel may read, if they are."""
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
            return f"an operand is a {type(tensor).__name__}, not a plain tensor"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "running under torch.func or forward-mode autograd"
    if torch.jit.is_tracing() or _len_torch_dispatch_stack() or not _function_modes_are_harmless():
        return "a tracer or a torch mode is watching the operations"
    for tensor in tensors:
        if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided or tensor.is_neg():
            return "an operand is a meta, nested, sparse or lazily negated tensor"
        if not torch._C._has_storage(tensor) or (tensor.numel() and not tensor.data_ptr()):
            return "an operand has no storage"
    return None


def _function_modes_are_harmless() -> bool:
    """`torch.set_default_device` is a mode too."""
    return all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def _signature(tensor: Tensor) -> Hashable:
    return (
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.data_ptr() % VECTOR_BYTES == 0,
    )


def _matcher(tensors: Sequence[Tensor], device_type: str, autocast: torch.dtype | None) -> Callable[..., bool]:
    """Dynamo's guard compares types, dtypes, devices, sizes, strides and dispatch state in one C++ call."""
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        check = _without_exceptions(guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check)
    except (AttributeError, TypeError):  # it is not public; without it every call goes by the key
        return lambda *tensors: False
    if autocast is None and not _len_torch_function_stack():
        return check
    # It knows neither autocast's dtype nor which modes are on.
    return lambda *tensors: (
        _function_modes_are_harmless()
        and check(*tensors)
        and (autocast is None or torch.get_autocast_dtype(device_type) == autocast)
    )


def _without_exceptions(check: Callable[..., bool]) -> Callable[..., bool]:
    """For a tensor without sizes or strides the guard throws a C++ exception, which would abort the process."""
    if native.extension:
        return native.extension.without_exceptions(check)
    return lambda *tensors: all(map(_has_strides, tensors)) and check(*tensors)


def _has_strides(tensor: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
