"""What watched code may do with tensors. Operations really run, on the probes."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...errors import Declined, raise_if_foreign
from ..guard import Read
from . import attributes
from .standins import NO_SLOT, Shape, StandIn, map_nested, role_of

if TYPE_CHECKING:
    from .watcher import Watcher

_C: Any = torch._C
_NAMESPACES = (_C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft)

# Fields and operations whose answers follow from the operands' dtypes, devices and numbers of dimensions.
KIND_FIELDS = {"dtype", "device", "ndim", "layout", "itemsize", "is_cuda", "is_cpu", "is_mps", "is_xpu", "is_meta"}
KIND_QUERIES = {
    *("dim", "ndimension", "is_floating_point", "is_complex", "element_size", "get_device", "type"),
    *("promote_types", "result_type", "can_cast"),
}
VALUE_READS = {"item", "tolist", "numpy", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"}
# These give a tensor, but their effects are not operations that a dispatch mode would see.
HIDDEN_EFFECTS = {"requires_grad_", "detach_", "share_memory_", "apply_", "map_", "map2_", "rename_"}


def is_operation(function: Any) -> bool:
    kind = type(function)
    if kind is BuiltinFunctionType:
        name = function.__name__
        return not name.startswith("_") and any(getattr(space, name, None) is function for space in _NAMESPACES)
    if kind is FunctionType:
        return function.__globals__.get("__name__") == "torch._tensor"
    if kind in attributes.C_METHODS:
        return function.__objclass__ is _C.TensorBase
    return issubclass(kind, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def get(watcher: Watcher, tensor: StandIn, name: str) -> Any:
    """`getattr`, for a tensor."""
    _, source, probe = role_of(tensor)
    recorder, cls, is_operand = watcher.recorder, type(source.value), source.slot != NO_SLOT
    entry = attributes.find_in_class(watcher, cls, name)
    if entry is None:
        if not is_operand:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return attributes.stand_in_if_there(watcher, recorder.attribute(source, name))
    if type(entry.value) not in attributes.C_FIELDS:
        return attributes.bind(watcher, entry, tensor, cls)

    assert probe is not None
    recorder.pin(entry)
    if name in KIND_FIELDS:
        return getattr(probe, name)
    if name == "shape":
        return _shape(watcher, probe)
    if name in ("T", "mT"):
        return watcher.stand_in_for_result(attrgetter(name)(probe))
    if name in ("requires_grad", "__class__") and is_operand:
        return watcher.stand_in(recorder.attribute(source, name))
    watcher.refuse(f"it reads a tensor's `{name}`")


def operate(watcher: Watcher, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = operation.__name__
    if name in VALUE_READS:
        watcher.refuse("what it does depends on the values in its input")
    if name in HIDDEN_EFFECTS:
        watcher.refuse(f"it calls `{name}` on a tensor")
    args, kwargs = map_nested(partial(_argument, watcher, name), (args, kwargs))
    if name in ("size", "numel", "nelement", "__len__"):
        return _size(watcher, name, *args, **kwargs)
    if name in ("__getitem__", "__setitem__"):
        if isinstance(args[1], str):  # torch would warn the user before it raises
            watcher.refuse("it takes a dict, not a tensor")
        _read_sliced_sizes(watcher, *args[:2])
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
        watcher.stand_in(watcher.recorder.read(Read.ASK, None, torch.get_default_dtype))

    # An error may come of the probes' sizes, so the code must not get to handle it.
    try:
        result = operation(*args, **kwargs)
    except Declined as refusal:
        watcher.refuse(str(refusal))
    except Exception as error:
        raise_if_foreign(error)
        watcher.refuse(describe_error(error))
    return None if name == "__setitem__" else map_nested(partial(_result, watcher, name), result)


def describe_error(error: Exception) -> str:
    cause = str(error).partition("\n")[0][:120]
    return f"it does not run on a trial input ({type(error).__name__}: {cause})"


def _argument(watcher: Watcher, name: str, value: Any) -> Any:
    if type(value) is Shape:
        return value.whole()
    if type(value) is not StandIn:
        return value
    _, source, probe = role_of(value)
    if probe is None:
        watcher.refuse(f"it passes `{source.name}` to `{name}`")
    return probe


def _result(watcher: Watcher, name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return watcher.stand_in_for_result(value)
    if name not in KIND_QUERIES and value is not NotImplemented:
        watcher.refuse(f"it calls `{name}`, which has an effect or tells of a tensor's memory or values")
    return value


def _size(watcher: Watcher, name: str, input: Tensor, dim: int | None = None) -> Any:
    shape = _shape(watcher, input)
    if name == "size":
        return shape if dim is None else shape[dim]
    return shape[0] if name == "__len__" else shape.whole().numel()


def _read_sliced_sizes(watcher: Watcher, tensor: Tensor, index: Any) -> None:
    """Torch skips a slice whose end lies past the size, so on a short probe `x[:100]` leaves nothing in a trace."""
    entries = [each for each in (index if isinstance(index, tuple | list) else (index,)) if each is not None]
    dim = 0
    for each in entries:
        if isinstance(each, slice) and each.stop is not None and dim < tensor.ndim:
            _size(watcher, "size", tensor, dim)
        dim += max(tensor.ndim - len(entries) + 1, 0) if each is ... else 1


def _shape(watcher: Watcher, probe: Tensor) -> Shape:
    def on_read(dimensions: range) -> None:
        # After a transpose or a flatten, a leading size can be the last one.
        is_a_width = any(probe.shape[-1:] == operand.shape[-1:] for operand in watcher.probes)
        watcher.reads_leading_sizes |= any(each != probe.ndim - 1 or not is_a_width for each in dimensions)

    return Shape(probe.shape, on_read)
