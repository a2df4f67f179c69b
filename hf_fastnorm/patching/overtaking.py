"""Says whether a call may run ahead of a region that it follows in the source, as `up_proj` does of `act_fn`.

The region's input is waiting meanwhile, so the call must not be able to reach it. A hook could: it may have kept that
tensor. So could a projection of the user's own, which may write each of its results into one buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import BuiltinFunctionType, ModuleType, NoneType
from typing import Any

from torch import Tensor, nn

from .._compat import GLOBAL_HOOKS, HOOKS
from ..trace.guard import MISSING, Check, Guard, Read
from ..trace.recorder import Recorder, Source
from .candidates import home_of
from .patch import STATE

# Their layers read their input and their own weights, and return a new tensor unless they are told to work in place.
_LIBRARIES = (
    *("torch.nn.modules.", "peft.tuners.", "bitsandbytes.nn.", "torchao."),
    *("transformers.pytorch_utils", "transformers.integrations."),
)


def objection_to_overtaking(
    paths: Sequence[Sequence[str]], module: nn.Module, namespace: dict[str, Any]
) -> tuple[Guard, str | None]:
    """Why one of these callees may not run first, if so. The answer stands while the guard holds for the module.

    Each path is a dotted name. It starts at the module if its first part is "", or else at a global.
    """
    reader, objection = _Reader(0, ()), None
    root = reader.root(0, module, "self")
    for path in paths:
        if not reader.changes_nothing(root, path, namespace):
            name = ".".join(filter(None, path))
            objection = f"`{name}` would run first, and has hooks or code that may change the region's input"
            break
    return reader.guard(()), objection


class _Reader(Recorder):
    """Writes each thing that it looks at into the guard."""

    def changes_nothing(self, module: Source, path: Sequence[str], namespace: dict[str, Any]) -> bool:
        callee = self.item(self.constant(namespace), path[0]) if path[0] else module
        for name in path[1:]:
            if self.pin_type(callee) in (Tensor, nn.Parameter):
                return True  # a method. Nothing is lifted past one that works in place.
            callee = self._member(callee, name)
        if issubclass(self.pin_type(callee), nn.Module):
            return not any(map(self._length, map(self.constant, GLOBAL_HOOKS))) and self._only_computes(callee)
        return self.pin(callee) is None or _is_torchs_function(callee.value)

    def _member(self, owner: Source, name: str) -> Source:
        """Without running a property, which might have effects of its own."""
        if not isinstance(owner.value, nn.Module | ModuleType):
            return self.constant(MISSING)
        state = self.read(Read.NAMESPACE, owner)
        for table in ("_modules", "_parameters", "_buffers") if isinstance(owner.value, nn.Module) else ():
            if name in state.value[table]:
                return self.item(self.item(state, table), name)
        return self.item(state, name)

    def _only_computes(self, module: Source) -> bool:
        cls = self.constant(self.pin_type(module))
        own = partial(self.read, Read.ITEM, self.read(Read.NAMESPACE, module))

        def has(name: str) -> bool:
            return self.pin_type(own(name)) is not type(MISSING)

        methods = (self.pin(self.attribute(cls, name)) for name in ("forward", "__call__"))
        if not all(home_of(each).startswith(_LIBRARIES) for each in methods):
            return False
        if any(self._length(own(name)) for name in HOOKS) or has("forward") or (has("_call_impl") and not has(STATE)):
            return False
        if self.pin(own("inplace")) not in (MISSING, False):
            return False
        self._length(table := own("_modules"))
        children = (self.item(table, name) for name in table.value)
        return all(self.pin_type(each) is NoneType or self._only_computes(each) for each in children)

    def _length(self, table: Source) -> Any:
        length = self.read(Read.LENGTH, table)
        self.require(Check.SAME, length, length.value)
        return length.value


def _is_torchs_function(callee: Any) -> bool:
    is_builtin = type(callee) is BuiltinFunctionType and (callee.__module__ or "").partition(".")[0] == "torch"
    return (is_builtin or home_of(callee) == nn.functional.__name__) and not callee.__name__.endswith("_")
