"""Puts a patch on one module and takes it off again. Only the instance's attributes change, never its class."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from . import hub
from .patch import STATE, Patch, belongs_to, has_patched_forward, is_own_forward, patch_of

# Plain attributes, which copies and pickles carry along.
SKIPPED = "_fastnorm_skipped"  # why a norm was left alone
LEFT_OUT_OF_REPLAY = "_fastnorm_left_out_of_replay"  # why, for a layer
KEEPS_HUB_KERNEL = "_fastnorm_keeps_hub_kernel"  # the patch gives way whenever the module has one


def put_on(module: nn.Module, patch: Patch) -> None:
    state = vars(module)
    patch.bind(module)
    patch.start(module)
    state[STATE] = patch
    for name, function in _METHODS.items():
        state.setdefault(name, MethodType(function, patch))
    if hub.can_get_hub_kernel(module) or hub.FUNCTIONS in state:
        state.setdefault("named_modules", MethodType(_named_modules, patch))
    _claim_forward(module, patch)


def take_off(module: nn.Module) -> None:
    state = vars(module)
    for name in (SKIPPED, LEFT_OUT_OF_REPLAY, KEEPS_HUB_KERNEL):
        state.pop(name, None)
    if (patch := patch_of(module)) is not None:
        patch.active = False  # a wrapper may hold on to our `forward`
        _remove(patch, module, state)


def is_patched(model: nn.Module) -> bool:
    """Also if `patch_model` has only left its reasons for doing nothing."""
    return any(name in vars(module) for module in model.modules() for name in (STATE, SKIPPED, LEFT_OUT_OF_REPLAY))


def stock_twin(module: nn.Module) -> nn.Module:
    """A shallow copy of the module as it would be without its patch."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    if (patch := patch_of(module)) is not None:
        _remove(patch, module, vars(twin))
    return twin


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether someone other than accelerate or `kernels` has put a `forward` on the instance."""
    state = vars(module)
    forward = state.get(_forward_name(state))
    return not (is_own_forward(module, forward) or hub.is_hub_kernel(module, forward))


def _forward_name(state: dict[str, Any]) -> str:
    """The attribute that holds the module's code. An accelerate hook takes `forward`, and calls `_old_forward`."""
    return "_old_forward" if "_hf_hook" in state and isinstance(state.get("forward"), partial) else "forward"


def _claim_forward(module: nn.Module, patch: Patch) -> None:
    """Puts the patch's `forward` in place of the module's own code or, if it may, of a Hub kernel."""
    state = vars(module)
    hub.take_over_functions(module, patch.hub_functions, patch.displaced_functions)
    name = _forward_name(state)
    forward = state.get(name)
    if belongs_to(patch, forward):
        return
    if is_own_forward(module, forward):
        patch.displaced = {"forward": forward} if getattr(forward, "__self__", None) is module else {}
    elif KEEPS_HUB_KERNEL not in state and hub.is_hub_kernel(module, forward):
        patch.displaced = {"forward": forward}
        if hub.REPOSITORY in state:
            patch.displaced[hub.REPOSITORY] = state.pop(hub.REPOSITORY)
        hub.announce_take_over()
    else:
        patch.displaced = {}
        return
    state[name] = MethodType(patch.function, patch)


def _remove(patch: Patch, module: nn.Module, state: dict[str, Any]) -> None:
    """Takes the patch out of the module's attributes, or out of a copy of them."""
    hub.give_back_functions(state, patch.displaced_functions, to_copies=state is not vars(module))
    name = _forward_name(state)
    if belongs_to(patch, state.get(name)):
        displaced = dict(patch.displaced)
        if "forward" in displaced:
            state[name] = displaced.pop("forward")
        state.update(displaced)
    for kept in ("_old_forward", "_original_forward"):  # by accelerate's hooks, and by its mixed precision
        if belongs_to(patch, state.get(kept)):
            state[kept] = MethodType(type(module).forward, module)
    for name in [name for name, value in state.items() if belongs_to(patch, value)]:
        del state[name]


# Python and torch look the following methods up on the instance, so a patch can stand in for them.


def _named_modules(patch: Patch, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
    """Brings the patch back after `kernelize`, which Transformers runs at each switch between `train` and `eval`.

    It removes or replaces each module's `forward` while walking over `named_modules()`. So the end of this module's
    turn in the walk is the moment to come back, whichever model around it is being kernelized.
    """
    module = patch.module()
    yield from type(module).named_modules(module, *args, **kwargs)
    if not is_compiling() and patch_of(module) is patch:
        _claim_forward(module, patch)


def _extra_repr(patch: Patch) -> str:
    module = patch.module()
    mark = "hf_fastnorm: fused add" if patch.fuses_add else "hf_fastnorm"
    return ", ".join(filter(None, [type(module).extra_repr(module), mark]))


def _replicate_for_data_parallel(patch: Patch) -> nn.Module:
    module = patch.module()
    replica: nn.Module = stock_twin(module)._replicate_for_data_parallel()
    if has_patched_forward(module):
        vars(replica).pop("forward", None)  # what the patch displaced is bound to the original
    put_on(replica, copy.copy(patch))
    return replica


def _prepare_scriptable(patch: Patch) -> nn.Module:
    twin = stock_twin(patch.module())
    twin._modules = twin._modules.copy()  # TorchScript swaps the children for their twins
    return twin.__prepare_scriptable__() if hasattr(twin, "__prepare_scriptable__") else twin  # type: ignore[operator]


def _reduce(patch: Patch, protocol: int) -> Any:
    from .pickling import reduce_patched  # which needs `put_on`

    return reduce_patched(patch, protocol)


_METHODS: dict[str, Callable[..., Any]] = {
    "extra_repr": _extra_repr,
    "_replicate_for_data_parallel": _replicate_for_data_parallel,
    "__prepare_scriptable__": _prepare_scriptable,
    "__reduce_ex__": _reduce,
}
