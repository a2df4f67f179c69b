"""Hub kernels: the `forward`s that the `kernels` library puts on modules, by default in Transformers 5.27."""

from __future__ import annotations

import copy
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from functools import cache
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from .._compat import GLOBAL_HOOKS

REPOSITORY = "_kernel_repo"  # where `kernels` notes the origin of a module's kernel
FUNCTIONS = "_kernel_funcs"  # by name, a module's own holders for the kernels of the functions that it calls


def can_get_hub_kernel(module: nn.Module) -> bool:
    return hasattr(type(module), "kernel_layer_name")


def is_hub_kernel(module: nn.Module, forward: Any) -> bool:
    """Goes by the layers that `kernels` has loaded, since other libraries bind a `forward` in just the same way."""
    if type(forward) is not MethodType or forward.__self__ is not module or not can_get_hub_kernel(module):
        return False
    decorator = getattr(sys.modules.get("kernels"), "use_kernel_forward_from_hub", None)
    loaded = getattr(decorator, "__globals__", {}).get("_CACHED_LAYER", {})
    return any(layer.forward is forward.__func__ for layer in list(loaded.values()))


def runs_hub_kernel(module: nn.Module) -> bool:
    return any(is_hub_kernel(module, vars(module).get(name)) for name in ("forward", "_old_forward"))


def hub_kernels_in(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Where a Hub kernel runs, and its name."""
    for name, module in model.named_modules():
        functions = vars(module).get(FUNCTIONS, {})
        holders = {name: module, **{f"{name}.{key}".lstrip("."): holder for key, holder in functions.items()}}
        for place, holder in holders.items():
            if runs_hub_kernel(holder):
                yield place, str(holder.kernel_layer_name)


def own_code(function: Any) -> tuple[Any, str | None]:
    """The function itself, where `kernels` has made a module of it, and what else calling that would do."""
    if not isinstance(function, nn.Module) or (inside := _inside(type(function).forward)) is None:
        return function, None
    cell, active = inside
    holder = ((active and active.get()) or {}).get(id(function), (function,))[0]
    for state in (function.__dict__, holder.__dict__):
        if "forward" in state or state.get("_compiled_call_impl"):
            return cell.cell_contents, "the function runs a Hub kernel"
        has_hooks = state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]
        if has_hooks or state["_backward_pre_hooks"] or any(GLOBAL_HOOKS):
            return cell.cell_contents, "the function has hooks"
    return cell.cell_contents, None


def _inside(forward: Any) -> tuple[CellType, Any] | None:
    """Where such a module's `forward` keeps the function, and where it looks for the calling module's holder."""
    if type(forward) is not FunctionType or not forward.__closure__ or not forward.__module__.startswith("kernels."):
        return None
    if "func" not in (names := forward.__code__.co_freevars):
        return None
    return forward.__closure__[names.index("func")], forward.__globals__.get("_ACTIVE_KERNEL_FUNCS")


def take_over_functions(module: nn.Module, names: Collection[str], displaced: dict[str, Callable[..., Any]]) -> None:
    """Moves the Hub kernels of these functions from the module's holders into `displaced`."""
    for name, holder in vars(module).get(FUNCTIONS, {}).items():
        # A holder goes by the name of its kernel, not by that of its function.
        if getattr(own_code(holder)[0], "__name__", None) in names and is_hub_kernel(
            holder, vars(holder).get("forward")
        ):
            displaced[name] = vars(holder).pop("forward").__func__
            announce_take_over()
        elif REPOSITORY not in vars(holder):  # `kernels` has since gone back to the function's own code
            displaced.pop(name, None)


def give_back_functions(state: dict[str, Any], displaced: dict[str, Callable[..., Any]], to_copies: bool) -> None:
    """`state` holds a module's attributes."""
    if displaced and to_copies:
        state[FUNCTIONS] = {name: copy.copy(holder) for name, holder in state[FUNCTIONS].items()}
    for name, kernel in displaced.items():
        holder = state[FUNCTIONS][name]
        vars(holder).setdefault("forward", MethodType(kernel, holder))


@cache
def announce_take_over() -> None:
    """Once in a process. It is logged, since a warning would stop a program that turns warnings into errors."""
    logging.getLogger("hf_fastnorm").warning(
        "hf_fastnorm: the patched modules no longer run their Hub kernels, and give the bits of the model's own "
        'PyTorch code. Pass hub_kernels="keep" to leave them.'
    )
