"""Reaches the loss of a model whose `forward` was wrapped before it was patched.

Accelerate's mixed precision, and so `Trainer`'s, puts wrappers around the class's function on the instance. They are
copied around the rewritten function, which gives what patching first would have. Deep copies of a model share the
wrappers, so those themselves must not change.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ..recompiling import cells_holding, clone
from .patch import Patch
from .weak_forward import WeakForward, is_own_forward

_originals: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by their copies


def reach_wrapped_loss(module: nn.Module, patch: Patch) -> None:
    state, function = vars(module), type(module).forward
    if not patch.fuses_loss or (rewritten := patch.rewritten.guard_and_copy(function)[1]) is None:
        return
    forward, hooked = state.get("forward"), state.get("_old_forward")
    if "_hf_hook" in state and type(hooked) is MethodType and is_own_forward(module, hooked):
        state["_old_forward"] = WeakForward(function, module)  # with a device map, that is what the wrappers call
    elif type(forward) is MethodType and forward.__self__ is module and forward.__func__ is not function:
        # Unwrapping takes the class's own decorators off too, so any of its layers may be the one that is called.
        replacements = dict(zip(map(id, _unwrapped(function)), _unwrapped(rewritten), strict=True))
        if (copy := _copy_around(forward.__func__, replacements)) is not None:
            _originals[copy] = forward.__func__
            state["forward"] = MethodType(copy, module)


def give_back_wrappers(state: dict[str, Any]) -> None:
    forward = state.get("forward")
    if type(forward) is MethodType and type(forward.__func__) is FunctionType and forward.__func__ in _originals:
        state["forward"] = MethodType(_originals[forward.__func__], forward.__self__)


def _unwrapped(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _copy_around(wrapper: Any, replacements: dict[int, Any]) -> Any:
    """None unless it wraps one of the functions that have a replacement, in a way that can be copied."""
    if id(wrapper) in replacements:
        return replacements[id(wrapper)]
    wrapped = getattr(wrapper, "__wrapped__", None)
    if wrapped is None or (inner := _copy_around(wrapped, replacements)) is None:
        return None
    if type(wrapper) is FunctionType and (holders := cells_holding(wrapper, wrapped)):
        copy = clone(wrapper, wrapper.__code__, dict.fromkeys(holders, CellType(inner)))
    elif type(wrapper).__module__.startswith("accelerate."):  # another object may have state that a copy would split
        copy = object.__new__(type(wrapper))
    else:
        return None
    vars(copy).update({name: inner if value is wrapped else value for name, value in vars(wrapper).items()})
    return copy
