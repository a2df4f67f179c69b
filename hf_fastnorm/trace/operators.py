"""Sees which of torch's operators one operation calls, and stops any that a play could not repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tag, Tensor

from .._compat import DispatchKey, storage_of, tree_leaves
from ..errors import Declined
from ..modes import ThreadLocalDispatchMode
from .ir import WARNINGS_RAISE

aten = torch.ops.aten

_COPIES = (aten.clone, aten._to_copy, aten._unsafe_view)  # what `reshape` and its like use where no view will do
call_without_warning: Callable[..., Any] = FunctionType(
    (lambda function, args, kwargs: function(*args, **kwargs)).__code__, WARNINGS_RAISE
)


class OperatorCheck(ThreadLocalDispatchMode):
    """Raises `Declined` before such an operator runs. `before_write` is told of each storage that will be written."""

    def __init__(self, device: torch.device, before_write: Callable[[int], None]) -> None:
        super().__init__()
        self._device, self._before_write = device, before_write
        self.names: set[str] = set()
        self.computes = self.needs_host = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, operator.overloadpacket
        # Autograd would have split it into others, but inference tensors go past autograd.
        if operator.namespace == "aten" and operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
            with self:
                return call_without_warning(operator._op_dk, (DispatchKey.CompositeImplicitAutograd, *args), kwargs)

        named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        if reason := _objection(operator, named):
            raise Declined(f"it calls `{packet.__name__}`, which {reason}")
        self.names.add(packet.__name__)
        for tensor in _written(operator, named):
            self._before_write(storage_of(tensor))
        self.computes |= not operator.is_view and packet not in _COPIES
        # Not by its results: attention gives its seed in a tensor on the host, which nothing reads.
        elsewhere = (leaf.device != self._device for leaf in tree_leaves(named) if isinstance(leaf, Tensor))
        goes_elsewhere = (named.get("device") or self._device).type != self._device.type
        self.needs_host |= packet is aten.lift_fresh or goes_elsewhere or any(elsewhere)
        return call_without_warning(operator._op, args, kwargs)


def _objection(operator: Any, named: dict[str, Any]) -> str | None:
    if operator.namespace != "aten":
        return "is not one of torch's own operators"
    if Tag.nondeterministic_seeded in operator.tags and not _is_attention_without_dropout(operator, named):
        return "draws random numbers"
    if _goes_by_values(operator, named):
        return "goes by the values in a tensor"
    reshapes = Tag.inplace_view in operator.tags and operator is not aten.detach_.default  # `torch.tensor` calls that
    return "changes a tensor's shape in place" if reshapes else None


def _goes_by_values(operator: Any, named: dict[str, Any]) -> bool:
    if isinstance(indices := named.get("indices"), list | tuple):  # with integers, the shape is fixed
        return any(index.dtype in (torch.bool, torch.uint8) for index in indices if isinstance(index, Tensor))
    return Tag.dynamic_output_shape in operator.tags or Tag.data_dependent_output in operator.tags


def _is_attention_without_dropout(operator: Any, named: dict[str, Any]) -> bool:
    return any(argument.name == "dropout_p" for argument in operator._schema.arguments) and not named.get("dropout_p")


def _written(operator: Any, named: dict[str, Any]) -> Iterator[Tensor]:
    for argument in operator._schema.arguments:
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        # Batch norm's schema does not say that it updates its statistics.
        if is_written or (argument.name.startswith("running_") and named.get("training")):
            yield from (leaf for leaf in tree_leaves(named.get(argument.name)) if isinstance(leaf, Tensor))
