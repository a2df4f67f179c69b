"""Says whether a call may run ahead of a region that it follows in the source, as `up_proj` does of `act_fn`.

The region's input is waiting meanwhile, so the call must not be able to reach it. A hook could: it may have kept that
tensor. So could a projection of the user's own, which may write each of its results into one buffer.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import BuiltinFunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..hooks import has_hooks
from ..runtime.guard import MISSING
from .candidates import home_of

# Their layers read their input and their own weights, and return a new tensor unless they are told to work in place.
_LIBRARIES = (
    *("torch.nn.modules.", "peft.tuners.", "bitsandbytes.nn.", "torchao."),
    *("transformers.pytorch_utils", "transformers.integrations."),
)


def objection_to_overtaking(path: Sequence[str], module: nn.Module, namespace: dict[str, Any]) -> str | None:
    """For the callee with this dotted name, which starts at the module if its first part is "", or else at a global."""
    callee = namespace.get(path[0], MISSING) if path[0] else module
    for name in path[1:]:
        if type(callee) in (Tensor, nn.Parameter):
            return None  # a method. Those that work in place are never lifted past.
        callee = _attribute(callee, name)
    if _only_computes(callee) if isinstance(callee, nn.Module) else callee is None or _is_torchs_function(callee):
        return None
    return f"`{'.'.join(filter(None, path))}` would run first, and has hooks or code that may change the region's input"


def _attribute(owner: Any, name: str) -> Any:
    """Without running a property, which might have effects of its own."""
    if isinstance(owner, nn.Module):
        for holder in (owner._modules, owner._parameters, owner._buffers):
            if name in holder:
                return holder[name]
    return vars(owner).get(name, MISSING) if isinstance(owner, nn.Module | ModuleType) else MISSING


def _is_torchs_function(callee: Any) -> bool:
    is_builtin = type(callee) is BuiltinFunctionType and (callee.__module__ or "").partition(".")[0] == "torch"
    return (is_builtin or home_of(callee) == nn.functional.__name__) and not callee.__name__.endswith("_")


def _only_computes(module: nn.Module) -> bool:
    state, forward = vars(module), type(module).forward
    if has_hooks(module) or "forward" in state or state.get("inplace"):
        return False
    if not home_of(forward).startswith(_LIBRARIES):
        return False
    children = state["_modules"]
    return not children or all(child is None or _only_computes(child) for child in children.values())
