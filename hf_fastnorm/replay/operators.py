"""Sees which of torch's operators one step calls, and stops any that a replay could not repeat."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tag, Tensor
from torch._C import DispatchKey

from ..errors import Declined
from ..modes import ThreadLocalDispatchMode
from .observation import leaves

aten = torch.ops.aten


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class OperatorCheck(ThreadLocalDispatchMode):
    """Raises `Declined` before such an operator runs. `writable` has the storages that the script itself made."""

    def __init__(self, device: torch.device, writable: Container[int]) -> None:
        super().__init__()
        self._device, self._writable = device, writable
        self.names: set[str] = set()
        self.computes = False
        self.written: list[int] = []  # storages

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd would have split it into others, but inference tensors go past autograd.
        if operator.namespace == "aten" and operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
            with self:
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        if reason := next(self._objections(operator, named), None):
            raise Declined(f"it calls `{operator.overloadpacket.__name__}`, which {reason}")
        self.names.add(operator.overloadpacket.__name__)
        self.computes |= not operator.is_view and operator.overloadpacket is not aten._unsafe_view
        self.written += map(storage_of, _written(operator, named))
        return operator(*args, **kwargs)

    def _objections(self, operator: Any, named: dict[str, Any]) -> Iterator[str]:
        tags, tensors = operator.tags, [each for each in leaves(named) if isinstance(each, Tensor)]
        if operator.namespace != "aten":
            yield "is not one of torch's own operators"
        if Tag.nondeterministic_seeded in tags and not _is_attention_without_dropout(operator, named):
            yield "draws random numbers"
        if _goes_by_values(operator, named):
            yield "goes by the values in a tensor"
        if Tag.inplace_view in tags or any(
            storage_of(each) not in self._writable for each in _written(operator, named)
        ):
            yield "changes a tensor that others can see"
        devices = {each.device.type for each in tensors} | {torch.device(named.get("device") or self._device).type}
        if devices != {self._device.type} or (
            operator.overloadpacket is aten.lift_fresh and self._device.type != "cpu"
        ):
            yield "moves data between devices"


def _goes_by_values(operator: Any, named: dict[str, Any]) -> bool:
    if isinstance(indices := named.get("indices"), list | tuple):  # with integers, the shape is fixed
        return any(each.dtype in (torch.bool, torch.uint8) for each in indices if isinstance(each, Tensor))
    is_tagged = Tag.dynamic_output_shape in operator.tags or Tag.data_dependent_output in operator.tags
    return is_tagged or operator.name().startswith("aten::_assert")


def _is_attention_without_dropout(operator: Any, named: dict[str, Any]) -> bool:
    return any(each.name == "dropout_p" for each in operator._schema.arguments) and not named.get("dropout_p")


def _written(operator: Any, named: dict[str, Any]) -> Iterator[Tensor]:
    for argument in operator._schema.arguments:
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        # Batch norm's schema does not say that it updates its statistics.
        if is_written or (argument.name.startswith("running_") and named.get("training")):
            yield from (each for each in leaves(named.get(argument.name)) if isinstance(each, Tensor))
