"""What is asked of a call's tensors: whether a kernel may read them, and whether they are like an earlier call's."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _compat, native
from .._compat import DeviceContext, get_current_function_mode_stack, len_torch_dispatch_stack, len_torch_function_stack
from ..backends.interface import VECTOR_BYTES
from ..errors import raise_if_foreign
from ..program.probes import Scale
from .checkpoints import UNKNOWN_HOOKS, has_unknown_hooks
from .overrides import REGISTRY_PROBES, objection_to_overrides

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_has_autocast = cache(torch.amp.is_autocast_available)

MODE_PROBES: tuple[Callable[[], int], ...] = (
    torch.is_grad_enabled,
    _compat.forward_ad_level,
    len_torch_dispatch_stack,
    len_torch_function_stack,
    *REGISTRY_PROBES,
)


def modes() -> tuple[int, ...]:
    """The state of torch's that a plan is made under."""
    return tuple([probe() for probe in MODE_PROBES])


def needs_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = _has_autocast(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def interception(tensors: Sequence[Any]) -> str | None:
    """Why something could tell a kernel from torch's own operators on these operands, or on any if none are given."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return f"an operand is a {type(tensor).__name__}, not a plain tensor"
    if _compat.are_functorch_transforms_active() or _compat.forward_ad_level() >= 0:
        return "running under torch.func or forward-mode autograd"
    if torch.is_grad_enabled() and torch.is_inference_mode_enabled():
        return "gradients are switched on inside inference mode"
    if _compat.is_tracing() or len_torch_dispatch_stack() or not _function_modes_are_harmless():
        return "a tracer or a torch mode is watching the operations"
    if has_unknown_hooks() and (not tensors or needs_gradients(tensors)):
        return UNKNOWN_HOOKS
    return objection_to_overrides() or next(filter(None, map(why_not_plain, tensors)), None)


def why_not_plain(tensor: Tensor) -> str | None:
    if type(tensor) not in _PLAIN_TYPES:
        return f"an operand is a {type(tensor).__name__}, not a plain tensor"
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided or tensor.is_neg() or tensor.is_quantized:
        return "an operand is a meta, nested, sparse, quantised or lazily negated tensor"
    if not _compat.has_storage(tensor) or (not tensor.data_ptr() and tensor.numel()):
        return "an operand has no storage"
    return None


def _function_modes_are_harmless() -> bool:
    """`torch.set_default_device` is a mode too."""
    if not len_torch_function_stack():
        return True
    return all(isinstance(mode, DeviceContext) for mode in get_current_function_mode_stack())


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % VECTOR_BYTES == 0


def signature(tensor: Tensor) -> tuple[Any, ...]:
    """Calls whose tensors have the same signatures share a plan."""
    return (
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        is_aligned(tensor),
    )


def rough_signature(tensors: Sequence[Any]) -> Hashable:
    """A quick guess at which plan to try. None if even asking for it could be seen."""
    if type(tensors[0]) not in _PLAIN_TYPES or len_torch_function_stack():
        return None
    return torch.is_grad_enabled(), torch.numel(tensors[0])  # the method would show in a TorchScript trace


def kind_of_call(tensors: Sequence[Tensor]) -> Hashable:
    """Calls of one kind share a decomposition. It is all that code may branch on without its guard knowing."""
    scale, gradients = Scale(), torch.is_grad_enabled()
    layouts = tuple(
        (type(each), *scale.shrink(each)[:2], each.dtype, each.device, each.requires_grad and gradients)
        for each in tensors
    )
    return layouts, gradients, autocast_dtype(tensors[0].device.type)


def matcher(tensors: Sequence[Tensor], any_size: Container[int] = ()) -> Callable[..., bool]:
    """Tells in one call, and faster than `signature`, whether other tensors are like these, alignment aside.

    Those at the places `any_size` may have any sizes and strides.
    """
    sizes, strides = zip(*_layouts(tensors, any_size), strict=True)
    try:
        guards: Any = _compat.dynamo_guards.TensorGuards
        check = _without_exceptions(
            guards(*tensors, dynamic_dims_sizes=[*sizes], dynamic_dims_strides=[*strides]).check
        )
    except (AttributeError, TypeError) as error:  # it is not public
        raise_if_foreign(error)
        return partial(_matches_in_python, _description(tensors, any_size), any_size)
    device_type = tensors[0].device.type
    autocast = autocast_dtype(device_type)
    if autocast is None and not len_torch_function_stack():
        return check
    # It knows neither autocast's dtype nor which modes are on.
    return lambda *tensors: (
        _function_modes_are_harmless()
        and check(*tensors)
        and (autocast is None or torch.get_autocast_dtype(device_type) == autocast)
    )


def _layouts(tensors: Sequence[Tensor], any_size: Container[int]) -> list[tuple[list[Any], list[Any]]]:
    return [
        ([None] * tensor.ndim,) * 2 if place in any_size else ([*tensor.shape], [*tensor.stride()])
        for place, tensor in enumerate(tensors)
    ]


def _matches_in_python(expected: object, any_size: Container[int], *tensors: Tensor) -> bool:
    return interception(tensors) is None and _description(tensors, any_size) == expected


def _description(tensors: Sequence[Tensor], any_size: Container[int]) -> object:
    """Like `TensorGuards`, it tells one tensor that is given twice from two that are alike."""
    kinds = [(type(each), each.dtype, each.device, each.requires_grad) for each in tensors]
    state = torch.is_inference_mode_enabled(), autocast_dtype(tensors[0].device.type)
    return kinds, _layouts(tensors, any_size), len({*map(id, tensors)}), state


def _without_exceptions(check: Callable[..., bool]) -> Callable[..., bool]:
    """For a tensor without sizes or strides the guard throws a C++ exception, which would abort the process."""
    if native.extension:
        return native.extension.without_exceptions(check)
    return lambda *tensors: all(map(_has_strides, tensors)) and check(*tensors)


def _has_strides(tensor: Any) -> bool:
    return type(tensor) in _PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested
