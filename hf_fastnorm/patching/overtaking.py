"""Says whether a call may run ahead of a region that it follows in the source, as `up_proj` does of `act_fn`.

The region's input is waiting meanwhile, so the call must not be able to reach it. A hook could: it may have kept that
tensor. So could a projection of the user's own, which may write each of its results into one buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import BuiltinFunctionType, ModuleType, NoneType
from typing import Any

from torch import Tensor, nn

from .._compat import GLOBAL_HOOKS, HOOKS
from ..trace.guard import MISSING, READS, Check, Guard, GuardStep, Read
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
    reader, objection = _Reader(module), None
    for path in paths:
        if not reader.changes_nothing(path, namespace):
            name = ".".join(filter(None, path))
            objection = f"`{name}` would run first, and has hooks or code that may change the region's input"
            break
    return Guard(reader.steps, 0, (), ()), objection


class _Reader:
    """Writes each thing that it looks at into a guard's steps. Values go by their slots there."""

    def __init__(self, module: nn.Module) -> None:
        self.steps, self._values = list[GuardStep](), list[Any]([module])

    def changes_nothing(self, path: Sequence[str], namespace: dict[str, Any]) -> bool:
        slot = self._read(Read.ITEM, self._read(Read.CONSTANT, 0, namespace), path[0]) if path[0] else 0
        for name in path[1:]:
            if self._type(slot) in (Tensor, nn.Parameter):
                return True  # a method. Nothing is lifted past one that works in place.
            slot = self._attribute(slot, name)
        if issubclass(self._type(slot), nn.Module):
            hooks = [self._read(Read.CONSTANT, 0, each) for each in GLOBAL_HOOKS]
            return not any(map(self._length, hooks)) and self._only_computes(slot)
        callee = self._value(slot)
        return callee is None or _is_torchs_function(callee)

    def _attribute(self, owner: int, name: str) -> int:
        """Without running a property, which might have effects of its own."""
        if not isinstance(self._values[owner], nn.Module | ModuleType):
            return self._read(Read.CONSTANT, 0, MISSING)
        holder = self._read(Read.NAMESPACE, owner)
        for key in ("_modules", "_parameters", "_buffers") if isinstance(self._values[owner], nn.Module) else ():
            if name in self._values[holder][key]:
                holder = self._read(Read.ITEM, holder, key)
                break
        return self._read(Read.ITEM, holder, name)

    def _only_computes(self, module: int) -> bool:
        cls, state = self._read(Read.CONSTANT, 0, self._type(module)), self._read(Read.NAMESPACE, module)

        def own(name: str) -> int:
            return self._read(Read.ITEM, state, name)

        def has(name: str) -> bool:
            return self._type(own(name)) is not type(MISSING)

        methods = (self._value(self._read(Read.ATTRIBUTE, cls, name)) for name in ("forward", "__call__"))
        if not all(home_of(each).startswith(_LIBRARIES) for each in methods):
            return False
        if any(self._length(own(name)) for name in HOOKS) or has("forward") or (has("_call_impl") and not has(STATE)):
            return False
        if self._value(own("inplace")) not in (MISSING, False):
            return False
        self._length(table := own("_modules"))
        children = (self._read(Read.ITEM, table, name) for name in self._values[table])
        return all(self._type(each) is NoneType or self._only_computes(each) for each in children)

    def _read(self, action: Read, slot: int, key: Any = None) -> int:
        self.steps.append(GuardStep(action, slot, key))
        self._values.append(READS[action](self._values[slot], key))
        return len(self._values) - 1

    def _value(self, slot: int, check: Check = Check.IS) -> Any:
        self.steps.append(GuardStep(check, slot, self._values[slot]))
        return self._values[slot]

    def _length(self, slot: int) -> Any:
        return self._value(self._read(Read.LENGTH, slot), Check.SAME)

    def _type(self, slot: int) -> type:
        self.steps.append(GuardStep(Check.TYPE_IS, slot, kind := type(self._values[slot])))
        return kind


def _is_torchs_function(callee: Any) -> bool:
    is_builtin = type(callee) is BuiltinFunctionType and (callee.__module__ or "").partition(".")[0] == "torch"
    return (is_builtin or home_of(callee) == nn.functional.__name__) and not callee.__name__.endswith("_")
